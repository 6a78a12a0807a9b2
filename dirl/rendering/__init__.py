"""Meshes to transparent renders. `mesh`, `poses`, `renderer` and `shared_scale` need the extra `render`."""
