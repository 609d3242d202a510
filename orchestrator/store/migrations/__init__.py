"""Bring what earlier releases stored up to today's format. No other code knows an old format."""
