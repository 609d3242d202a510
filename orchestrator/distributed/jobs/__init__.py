"""Submit jobs to a cluster, and download their results."""
