"""Scripts that draw the figures in docs/pictures."""
