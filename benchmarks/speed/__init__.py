"""Speed and memory, side by side with the published recipe and with torch-uncertainty."""
