"""The Ray engine, its pool of actors, and the room that the cluster has for them."""
