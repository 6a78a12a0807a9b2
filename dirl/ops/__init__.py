"""Masks, random state, devices, processes and progress reporting."""
