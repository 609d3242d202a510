"""Read images from folders, archives and known sets."""
