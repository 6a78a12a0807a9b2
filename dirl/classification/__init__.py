"""The classification task: its batches, loss, evaluation and predictor."""
