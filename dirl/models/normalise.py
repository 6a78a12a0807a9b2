"""Input normalisation. It is part of the model, so that training and prediction cannot differ."""

import torch
from torch import Tensor, nn

# Added to the standard deviation, so that the noise in a blank image is not amplified.
STD_EPSILON = 0.005
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def standardise_images(images: Tensor, mean_dims: tuple[int, ...], std_dims: tuple[int, ...], epsilon: float) -> Tensor:
    """Return (images − mean) / (std + `epsilon`), with the mean over `mean_dims` and the std over `std_dims`."""
    centred = images - images.mean(mean_dims, keepdim=True)
    return centred / ((centred.square().mean(std_dims, keepdim=True) + 1e-12).sqrt() + epsilon)


class Standardise(nn.Module):
    """Standardises each image to zero mean and unit variance over `dims`: (2, 3) is per channel."""

    def __init__(self, dims: tuple[int, ...]) -> None:
        super().__init__()
        self.dims = dims

    def forward(self, images: Tensor) -> Tensor:
        return standardise_images(images, self.dims, self.dims, STD_EPSILON)


class FixedNormalise(nn.Module):
    """Normalises every image with the same per-channel `mean` and `std`, which are stored with the weights."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: tuple[float, ...] = IMAGENET_MEAN, std: tuple[float, ...] = IMAGENET_STD) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean).view(3, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(3, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.std


class Greyscale(nn.Module):
    """Replaces all three channels with the ITU-R 601 luma."""

    def forward(self, images: Tensor) -> Tensor:
        return (0.299 * images[:, :1] + 0.587 * images[:, 1:2] + 0.114 * images[:, 2:]).expand_as(images)
