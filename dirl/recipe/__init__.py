"""The validated recipe, its overrides and its defaults. Nothing here imports torch."""
