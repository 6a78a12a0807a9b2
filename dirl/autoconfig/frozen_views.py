"""The number of augmented views that a frozen backbone encodes."""

from dirl.recipe.schema import Recipe

# A small source, such as one drawing per class, gets extra views: this many in total, and at most this many per image.
MIN_TOTAL_VIEWS, MAX_VIEWS_PER_IMAGE = 500, 16


def count_source_views(recipe: Recipe, image_count: int) -> int:
    """Count the strong views of each image, for a source of `image_count` images."""
    return max(recipe.frozen.views, min(MAX_VIEWS_PER_IMAGE, MIN_TOTAL_VIEWS // image_count))
