import numpy as np
import pytest
import torch

from dirl.models.backbones.chroma_net import CHROMA_STD_EPSILON, AppendContrastAndChroma, compute_chroma
from dirl.models.backbones.contrast_net import AppendLocalContrast


def test_chroma_norm_is_the_standardised_distance_from_grey():
    images = torch.randn(3, 3, 5, 7)
    for image, chroma in zip(images.numpy(), compute_chroma(images).numpy(), strict=True):
        colour = image - image.mean(axis=0)
        distances = np.linalg.norm(colour - colour.mean(axis=(1, 2), keepdims=True), axis=0)
        expected = distances / (np.sqrt((distances**2).mean() / 2) + CHROMA_STD_EPSILON)
        np.testing.assert_allclose(np.linalg.norm(chroma, axis=0), expected, rtol=1e-4)


def test_a_grey_image_has_no_chroma():
    assert compute_chroma(torch.randn(2, 1, 8, 8).expand(-1, 3, -1, -1)).abs().max() < 1e-5


def test_a_faint_hue_is_separated_from_strong_shading():
    object_mask = torch.zeros(16, 16, dtype=torch.bool)
    object_mask[6:10, 4:12] = True
    images = torch.randn(1, 1, 16, 16) + torch.tensor([0.2, -0.2, 0])[:, None, None] * object_mask
    chroma_norm = compute_chroma(images)[0].norm(dim=0)
    assert chroma_norm[object_mask].min() > 5 * chroma_norm[~object_mask].max()
    assert chroma_norm[object_mask].min() > 1


@pytest.mark.parametrize("bf16", [False, True])
def test_the_first_channels_are_those_of_contrast_net_at_full_precision(bf16):
    images = torch.randn(2, 3, 12, 10)
    with torch.autocast("cpu", enabled=bf16):
        channels = AppendContrastAndChroma()(images)
    assert channels.equal(torch.cat([AppendLocalContrast()(images), compute_chroma(images)], dim=1))
