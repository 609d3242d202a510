"""Score and calibrate predictions."""
