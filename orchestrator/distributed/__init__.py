"""Everything that imports Ray. `runtime` comes first: it sets what Ray reads on import."""
