"""Prepare data that is too large for memory once, as shards that members read for themselves."""
