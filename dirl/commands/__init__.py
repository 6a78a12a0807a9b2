"""The public operations. `dirl` exports each one, and `dirl.cli` wraps it."""
