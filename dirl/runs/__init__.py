"""The run directory: its format, lock, checksums and migrations."""
