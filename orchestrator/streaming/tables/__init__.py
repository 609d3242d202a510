"""Prepare a large table with the code that loads a small one.

Workers sample its rows, and the driver fits the split and the encoding to that sample. Workers then
check, split and encode every row. Training rows become shards, and held-out rows stay in memory.
"""
