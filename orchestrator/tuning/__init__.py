"""A search without Ray: its space, one rate's trial, and what the trials amount to."""
