"""Image and video files to uint8 pixels of the run's size."""
