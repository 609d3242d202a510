"""Workers as Ray actors: alone, or in a group that trains one member together."""
