"""Checks of the data, and the report that collects their results."""
