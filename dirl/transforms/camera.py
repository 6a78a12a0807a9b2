"""Camera effects: an albumentations pipeline that the recipe declares, run on the CPU one image at a time."""

import os
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from dirl.data.samples import Pixels
from dirl.errors import DirlError, format_choices
from dirl.recipe.fields import Effect

# The transforms that match an image's style to a real photo, and the keyword that passes each its reference images.
REFERENCE_KEYS = {
    "FDA": "fda_metadata",
    "HistogramMatching": "hm_metadata",
    "PixelDistributionAdaptation": "pda_metadata",
}


def build_preset_effects(image_side: int) -> list[Effect]:
    """Return lighting, lens, sensor and compression effects, in that order. The blur scales with `image_side`."""
    kernel_size = max(3, image_side // 32 * 2 + 3)
    return [
        {"RandomShadow": {"shadow_roi": (0, 0, 1, 1), "shadow_intensity_range": (0.2, 0.5), "p": 0.2}},
        {"RandomGamma": {"gamma_limit": (50, 220), "p": 0.7}},
        {"MotionBlur": {"blur_limit": (3, kernel_size), "p": 0.3}},
        {"Downscale": {"scale_range": (0.45, 0.9), "interpolation_pair": {"downscale": 3, "upscale": 1}, "p": 0.6}},
        {"GaussNoise": {"std_range": (0.005, 0.03), "p": 0.4}},
        {"ImageCompression": {"quality_range": (50, 95), "p": 0.3}},
    ]


class CameraPipeline:
    """Applies `effects` in order. Each is a pixel-level transform's name, a `{name: arguments}` pair, or `preset`."""

    def __init__(self, effects: Sequence[Effect], image_size: tuple[int, int]) -> None:
        expanded_effects: list[Effect] = []
        for effect in effects:
            expanded_effects += build_preset_effects(min(image_size)) if effect == "preset" else [effect]
        self.effects = [
            (name, arguments or {})
            for effect in expanded_effects
            for name, arguments in ({effect: None} if isinstance(effect, str) else effect).items()
        ]
        self.reference_keys = [
            arguments.get("metadata_key", REFERENCE_KEYS[name])
            for name, arguments in self.effects
            if name in REFERENCE_KEYS
        ]
        for name, arguments in self.effects:
            self._validate_effect(name, arguments, image_size)

    def apply_effects(self, images: Pixels, references: Pixels, seed: int) -> Pixels:
        """Return `images` [N, H, W, 3] with the effects applied. Calls share no state, so this is thread-safe."""
        return self._run_effects(self.effects, images, references, seed)

    def _run_effects(
        self, effects: list[tuple[str, dict[str, Any]]], images: Pixels, references: Pixels, seed: int
    ) -> Pixels:
        albumentations = _import_albumentations()
        transforms = [getattr(albumentations, name)(**arguments) for name, arguments in effects]
        # With one shared seed, the transforms' decisions to apply would be correlated.
        transform_seeds = np.random.SeedSequence(seed).generate_state(len(transforms))
        for transform, transform_seed in zip(transforms, transform_seeds, strict=True):
            transform.set_random_seed(int(transform_seed))
        outputs = []
        for index, image in enumerate(images):
            metadata = {key: [references[index % len(references)]] for key in self.reference_keys}
            for transform in transforms:
                image = transform(image=image, **metadata)["image"]
            outputs.append(image)
        return np.stack(outputs)

    def _validate_effect(self, name: str, arguments: dict[str, Any], image_size: tuple[int, int]) -> None:
        albumentations = _import_albumentations()
        valid_names = sorted(
            member_name
            for member_name, member in vars(albumentations).items()
            if isinstance(member, type) and albumentations.ImageOnlyTransform in member.__mro__[1:]
        )
        if name not in valid_names:
            raise DirlError(
                f"camera.effects: albumentations has no pixel-level '{name}'. {format_choices(name, valid_names)}"
            )
        inputs = np.random.default_rng(0).integers(0, 256, (2, *image_size, 3), np.uint8)
        try:
            with warnings.catch_warnings(action="ignore"):
                transform_class = getattr(albumentations, name)
                # Only a class with its own schema is certain to accept `strict`.
                options = {"strict": True} if "InitSchema" in vars(transform_class) else {}
                if invalid_names := transform_class(**arguments, **options).invalid_args:
                    raise ValueError(f"it has no argument {', '.join(invalid_names)}")
                outputs = self._run_effects([(name, arguments | {"p": 1})], inputs, inputs, 0)
        except Exception as error:  # OpenCV, pydantic and numpy raise unrelated exception types.
            reason = " ".join(str(error).split())[:300]
            raise DirlError(
                f"camera.effects: {name} fails with {arguments} ({reason}). Correct its arguments."
            ) from error
        if outputs.shape != inputs.shape or outputs.dtype != np.uint8:
            raise DirlError(f"camera.effects: {name} does not return an 8-bit colour image. Remove it.")


def _import_albumentations() -> Any:
    # Without this variable, the import queries PyPI for a newer version.
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
    import albumentations

    return albumentations
