"""Argument parsing and printing, over the public Python API."""
