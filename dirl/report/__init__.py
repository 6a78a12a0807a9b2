"""TensorBoard logging and the self-contained HTML pages."""
