"""The papers' comparisons, at the size that two CPU cores allow."""
