"""One reader for each mesh format. Each returns a `Model`, or raises `MeshError` with the cause."""
