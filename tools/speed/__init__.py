"""Time and memory benchmarks, which produce the tables of docs/speed.md."""
