"""Prepare many images: the driver splits their names, and workers decode them into shards."""
