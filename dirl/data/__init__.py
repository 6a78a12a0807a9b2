"""Data loading: from the user's files to uint8 batches."""
