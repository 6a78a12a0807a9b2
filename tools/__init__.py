"""Benchmarks and generators for the docs. Run one from the repository root, as `python -m tools.JOB.NAME`."""
