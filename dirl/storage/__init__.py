"""Atomic writes, CSV files and the disk cache."""
