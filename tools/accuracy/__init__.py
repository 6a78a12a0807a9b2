"""Accuracy benchmarks, which produce the tables of docs/results.md."""
