"""Run a model on any number of images: features, logits and novelty."""
