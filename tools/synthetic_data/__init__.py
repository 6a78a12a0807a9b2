"""Generators of the data sets that the benchmarks use."""
