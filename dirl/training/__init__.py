"""The training loop, its `Task` protocol, optimisers, checkpoints and CUDA graphs."""
