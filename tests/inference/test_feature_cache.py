import numpy as np
import pytest
import torch

import dirl
import toy
from dirl.data.image_store import ImageStore
from dirl.inference.feature_cache import BackboneFeatureCache


@pytest.mark.parametrize("damage", ["truncated", "zeroed", "partly_zeroed"])
def test_damaged_features_are_computed_again(run, damage):
    predictor = dirl.load_run(run)
    images = ImageStore.from_arrays(list(toy.make_shapes(6)[0]))

    def open_cache():
        return BackboneFeatureCache(predictor.model, predictor.recipe.model, images.size, bf16=False)

    cache = open_cache()
    expected = cache(images)
    content = np.fromfile(cache.file, np.uint8)
    if damage == "truncated":
        content = content[: len(content) // 2 + 3]
    else:
        content[slice(None) if damage == "zeroed" else slice(8, cache.record_dtype.itemsize)] = 0
    content.tofile(cache.file)
    torch.testing.assert_close(open_cache()(images), expected)
    repaired_size = cache.file.stat().st_size
    torch.testing.assert_close(open_cache()(images), expected)
    assert cache.file.stat().st_size == repaired_size
