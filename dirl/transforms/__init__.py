"""Augmentation and compositing, with separate random parameters for every image."""
