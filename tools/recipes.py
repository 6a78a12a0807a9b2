"""Paths of the bundled recipes that several benchmarks train."""

SMALL_IMAGES_RECIPE = "recipes/small_images.yaml"
PHOTOS_RECIPE = "recipes/photos.yaml"
