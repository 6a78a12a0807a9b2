"""Pool a backbone's output into one vector per image."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dirl.errors import DirlError

PoolFunction = Callable[[nn.Module, Tensor], Tensor]

# Standard deviations of the spatial Gaussian weights, as fractions of the image's side.
CENTRE_SIGMA = 0.125
LAYOUT_SIGMA = 0.2
COLOUR_SIGMA = 0.1
RING_SIGMAS = (0.175, 0.3)
LAYOUT_WEIGHT, COLOUR_WEIGHT = 4, 0.4
# The soft bins of the colour histogram, per channel, in units of normalised pixel values.
BIN_COUNT, BIN_RANGE, BIN_SIGMA = 5, (-2, 2.5), 0.66


def pool_output(backbone: nn.Module, images: Tensor) -> Tensor:
    """Return the output [N, C] of `backbone`, after global average pooling if it is a feature map [N, C, h, w]."""
    output = backbone(images)
    return nn.functional.adaptive_avg_pool2d(output, 1).flatten(1) if _is_feature_map(output) else output


def skip_last_patches(backbone: nn.Module) -> None:
    """If `backbone` is a ViT that outputs its class token, skip the patch tokens in its last three linear layers."""
    if type(backbone).__name__ != "VisionTransformer" or getattr(backbone, "global_pool", None) != "token":
        return
    last_block: Any = backbone.get_submodule("blocks")[-1]  # type: ignore[index]
    if type(last_block).__name__ == "Block" and getattr(backbone, "attn_pool", None) is None:
        for layer in (last_block.attn.proj, last_block.norm2):
            layer.register_forward_pre_hook(_select_class_token)


def _select_class_token(_: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
    return inputs[0][:, :1]


def pool_centre(backbone: Any, images: Tensor, layout: bool = False, colour: bool = False) -> Tensor:
    """Return the centre-weighted mean [N, C] of the last feature map of `backbone`, or of its patch tokens.

    A class token summarises the whole scene, whereas the centre of a crop is the object, whatever the background.
    Backbones are trained to be invariant to mirroring, scale and colour. `layout` appends the map's vertical,
    horizontal and radial contrasts [N, 3C], and `colour` appends a histogram [N, BIN_COUNT³] of the image's centre.
    """
    if hasattr(backbone, "forward_intermediates"):
        maps = backbone.forward_intermediates(images, indices=1, norm=True, intermediates_only=True)[0]
    elif not _is_feature_map(maps := backbone(images)):
        raise DirlError("model.pool needs a timm network, or one that returns feature maps. Set model.pool=own.")
    centre = (maps * _make_gaussian_weights(maps, CENTRE_SIGMA)).sum((2, 3))
    descriptors = [centre]
    if layout:
        descriptors += [LAYOUT_WEIGHT * (maps * weights).sum((2, 3)) for weights in _make_layout_weights(maps)]
    if colour:
        descriptors.append(COLOUR_WEIGHT * centre.norm(dim=1, keepdim=True) * _compute_colour_histogram(images))
    return torch.cat(descriptors, dim=1)


POOLS: dict[str, PoolFunction] = {
    "centre": pool_centre,
    "layout": partial(pool_centre, layout=True),
    "colour": partial(pool_centre, colour=True),
    "layout_colour": partial(pool_centre, layout=True, colour=True),
}


def _make_layout_weights(maps: Tensor) -> list[Tensor]:
    """Return three filters [h, w]: a Gaussian's derivatives in y and in x, and a difference of Gaussians."""
    gaussian = _make_gaussian_weights(maps, LAYOUT_SIGMA)
    derivatives = [gaussian * coordinate / LAYOUT_SIGMA for coordinate in _make_cell_coordinates(maps)]
    inner, outer = (_make_gaussian_weights(maps, sigma) for sigma in RING_SIGMAS)
    return [*derivatives, outer - inner]


def _compute_colour_histogram(images: Tensor) -> Tensor:
    """Return a centre-weighted soft RGB histogram [N, BIN_COUNT³] of unit norm. `images` have a std of about 1."""
    thumbnails = nn.functional.avg_pool2d(images.float(), max(1, min(images.shape[2:]) // 16))
    bin_centres = torch.linspace(*BIN_RANGE, BIN_COUNT, device=images.device)
    red, green, blue = (-((thumbnails[..., None] - bin_centres) ** 2) / (2 * BIN_SIGMA**2)).softmax(4).unbind(1)
    red = red * _make_gaussian_weights(thumbnails, COLOUR_SIGMA)[..., None]
    counts = (red[..., None, None] * green[..., None, :, None] * blue[..., None, None, :]).sum((1, 2))
    return nn.functional.normalize(counts.flatten(1))


def _make_cell_coordinates(maps: Tensor) -> tuple[Tensor, Tensor]:
    """Return the coordinates y [h, 1] and x [w] of the cell centres of `maps`, between −0.5 and 0.5."""
    y, x = ((torch.arange(size, device=maps.device) + 0.5) / size - 0.5 for size in maps.shape[2:])
    return y[:, None], x


def _make_gaussian_weights(maps: Tensor, sigma: float) -> Tensor:
    """Return centred Gaussian weights [h, w] for `maps`, which sum to 1."""
    y, x = ((-(coordinate**2) / (2 * sigma**2)).softmax(0) for coordinate in _make_cell_coordinates(maps))
    return y * x


def _is_feature_map(output: object) -> bool:
    return isinstance(output, Tensor) and output.ndim == 4
