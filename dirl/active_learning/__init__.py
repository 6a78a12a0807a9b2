"""Selection of the real images to label next."""
