import pytest
import torch
from torch.nn.functional import max_pool2d, normalize

import toy
from dirl.recipe.augment import AugmentConfig
from dirl.transforms.compositing import composite_source
from dirl.transforms.views import make_views, to_float_images
from dirl.transforms.warp import resample_affine

OPERATIONS = ["rotation", "scale", "stretch", "shear", "shift", "grey", "colour", "contrast", "brightness"]
OPERATIONS += ["thickness", "blur", "sharpen", "noise", "cutout"]
ALL_DISABLED = dict.fromkeys(OPERATIONS, 0) | {"strong_share": 1, "object_shade": 0}
IMAGE = torch.randint(60, 200, (1, 12, 20, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
COPY_COUNT = 512
COPIES = IMAGE.expand(COPY_COUNT, -1, -1, -1)


def augment_images(images=COPIES, photos=None, **overrides):
    config = AugmentConfig(**ALL_DISABLED | overrides)
    return make_views(composite_source(images, config, photos), config)


def assert_about_half(mask):
    assert 0.35 < mask.float().mean() < 0.65


def test_disabled_operations_leave_images_unchanged():
    images = to_float_images(torch.from_numpy(toy.make_shapes(9)[0]))
    assert make_views(images, AugmentConfig(**ALL_DISABLED)).equal(images)


def test_thickness_interpolates_towards_a_dilation_or_an_erosion():
    original = to_float_images(IMAGE)
    dilated_and_eroded = torch.cat([max_pool2d(original, 3, 1, 1), -max_pool2d(-original, 3, 1, 1)])
    directions = (dilated_and_eroded - original).flatten(1)
    differences = (augment_images(thickness=0.5) - original).flatten(1)
    similarities, indices = (normalize(differences) @ normalize(directions).T).max(dim=1)
    weights = differences.norm(dim=1) / directions.norm(dim=1)[indices]
    # Rounding error dominates the direction of a near-zero difference.
    assert similarities[weights > 1e-3].min() > 0.999
    assert_about_half(indices)
    assert 0.45 < weights.max() < 0.5 + 1e-5


@pytest.mark.parametrize("name", OPERATIONS)
def test_each_operation_has_per_image_parameters(name):
    views = augment_images(COPIES[:128], **{name: 30 if name == "rotation" else 0.5})
    assert len(views.unique(dim=0)) >= (2 if name == "grey" else 32)
    assert views.min() >= 0
    assert views.max() <= 1


@pytest.mark.parametrize(
    ("name", "transform"),
    [("flip", lambda x: x.flip(3)), ("flip_vertical", lambda x: x.flip(2)), ("invert", lambda x: 1 - x)],
)
def test_flips_and_inversion_apply_exactly_to_about_half_of_the_images(name, transform):
    views, original = augment_images(**{name: True}), to_float_images(IMAGE)
    is_original, is_transformed = (
        (views - expected).abs().amax((1, 2, 3)) < 1e-4 for expected in (original, transform(original))
    )
    assert (is_original ^ is_transformed).all()
    assert_about_half(is_transformed)


def test_rotation_is_rigid_on_a_wide_image_and_covers_all_angles():
    images = torch.zeros(COPY_COUNT, 21, 41, 3, dtype=torch.uint8)
    images[:, 10, 27] = 255
    views = augment_images(images, rotation=360, edges="repeat")[:, 0]
    y, x = torch.meshgrid(torch.arange(21.0) - 10, torch.arange(41.0) - 20, indexing="ij")
    centroids = normalize(views.flatten(1), p=1) @ torch.stack([x.flatten(), y.flatten()], dim=1)
    torch.testing.assert_close(centroids.norm(dim=1), torch.full((COPY_COUNT,), 7.0), atol=0.2, rtol=0)
    assert torch.histc(centroids[:, 1].atan2(centroids[:, 0]), 8, -torch.pi, torch.pi).min() > COPY_COUNT / 20


def test_border_padding_matches_torch_and_uses_only_reflection_mode(monkeypatch):
    images, matrices = torch.rand(8, 3, 9, 14), 2 * torch.randn(8, 2, 3)
    grid = torch.nn.functional.affine_grid(matrices, images.shape, align_corners=False)
    expected = torch.nn.functional.grid_sample(images, grid, padding_mode="border", align_corners=False)
    grid_sampler, padding_modes = torch.grid_sampler, []
    monkeypatch.setattr(torch, "grid_sampler", lambda *args: padding_modes.append(args[3]) or grid_sampler(*args))
    torch.testing.assert_close(resample_affine(images, matrices, (9, 14), "border"), expected, atol=1e-4, rtol=0)
    assert padding_modes == [2]  # reflection, which MPS supports


def test_weak_view_has_no_photometric_augmentation():
    originals = to_float_images(COPIES)
    views = make_views(originals, AugmentConfig(invert=True, weak=0, strong_share=0.5))
    differences = (views - originals).abs().amax((1, 2, 3))
    assert ((differences < 1e-4) | (differences > 0.05)).all()
    assert_about_half(differences < 1e-4)


def test_default_photometric_augmentation_preserves_a_dark_low_contrast_image():
    dark_images = COPIES[:64] // 16
    defaults = {name: getattr(AugmentConfig(), name) for name in ("contrast", "brightness", "noise")}
    views = augment_images(dark_images, **defaults)
    correlations = torch.corrcoef(torch.cat([to_float_images(dark_images[:1]), views]).flatten(1))[0, 1:]
    assert correlations.min() > 0.85


class TestTransparentRenders:
    @pytest.fixture
    def renders(self):
        """A red square that fills the middle half of each side."""
        renders = torch.tensor([128, 128, 128, 255], dtype=torch.uint8).repeat(COPY_COUNT, 24, 24, 1)
        renders[:, 6:18, 6:18] = torch.tensor([255, 0, 0, 0])
        return renders

    def test_object_is_unchanged_and_background_varies(self, renders):
        views = augment_images(renders, object_size=1)
        torch.testing.assert_close(views[:, :, 6:18, 6:18], to_float_images(renders)[:, :3, 6:18, 6:18])
        assert len(views[:, :, 0, 0].unique(dim=0)) > 0.9 * COPY_COUNT

    def test_backgrounds_come_from_the_photos_and_size_and_position_vary(self, renders):
        green_photos = torch.tensor([0, 255, 0], dtype=torch.uint8).repeat(2, 48, 48, 1)
        views = augment_images(renders, green_photos, object_size=(0.4, 0.9))
        torch.testing.assert_close(views[:, 0] + views[:, 1], torch.ones(COPY_COUNT, 24, 24), atol=1e-3, rtol=0)
        sizes = views[:, 0].sum((1, 2)).sqrt() / 12
        assert 0.33 < sizes.min() < 0.5
        assert 0.8 < sizes.max() < 0.97
        assert (normalize(views[:, 0].sum(1), p=1) @ torch.arange(24.0)).std() > 1

    def test_object_and_background_gains_are_independent(self, renders):
        views = augment_images(renders, object_size=1, backgrounds=False, object_shade=0.8)
        gains = torch.stack([views[:, 0, 12, 12], views[:, 0, 0, 0] * 255 / 128])
        assert 0.19 < gains.min() < 0.3 < 0.9 < gains.max() <= 1
        assert torch.corrcoef(gains)[0, 1].abs() < 0.3

    def test_opaque_image_in_the_batch_is_unchanged(self, renders):
        renders[0, ..., 3] = 0
        views = augment_images(renders, object_shade=0.8)
        torch.testing.assert_close(views[0], to_float_images(renders)[0, :3], atol=1e-4, rtol=0)
