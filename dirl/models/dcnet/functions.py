"""DCNet's magnitude functions h(r) and angular functions g(θ), as elementwise formulas that a compiler can fuse.

For a filter w and a patch x, r = ‖x‖ and θ is the angle between them.
"""

from collections.abc import Callable
from math import pi
from typing import NamedTuple

import torch
from torch import Tensor

# arccos has an infinite slope at ±1.
COSINE_LIMIT = 1 - 1e-6


class Coefficients(NamedTuple):
    alpha: Tensor
    beta: Tensor
    k: Tensor
    radius: Tensor  # [G, F]: ρ for each of the F filters in each of the G groups
    inverse_radius: Tensor  # [G, F]: 1/ρ, which saves a division per output
    filter_norm: Tensor  # [G, F]: ‖w‖


def _compute_tanh(values: Tensor) -> Tensor:
    """Return tanh(`values`) by way of the sigmoid. Compiled for a CPU, this takes half the time of `torch.tanh`."""
    return 2 * torch.sigmoid(2 * values) - 1


Formula = Callable[[Tensor, Coefficients], Tensor]

# h(r)
MAGNITUDE_FUNCTIONS: dict[str, Formula] = {
    "sphere": lambda r, c: c.alpha,
    "ball": lambda r, c: c.alpha * (r * c.inverse_radius).clamp(max=1),
    "tanh": lambda r, c: c.alpha * _compute_tanh(r * c.inverse_radius),
    "linear": lambda r, c: c.alpha * r,
    "segmented": lambda r, c: c.beta * r + (c.alpha - c.beta) * torch.minimum(r, c.radius),
    "log": lambda r, c: c.alpha * torch.log1p(r),
    "mixed": lambda r, c: c.alpha * r + c.beta * torch.log1p(r),
}

# The variants of h(r) that depend on ‖w‖.
WEIGHTING_FUNCTIONS: dict[str, Callable[[Formula, Tensor, Coefficients], Tensor]] = {
    "none": lambda h, r, c: h(r, c),
    "linear": lambda h, r, c: c.filter_norm * h(r, c),
    "joint": lambda h, r, c: h(c.filter_norm * r, c),
    "separate": lambda h, r, c: torch.tanh(c.filter_norm * c.inverse_radius) * h(r, c),
}


def _compute_complementary_angle(cosine: Tensor) -> Tensor:
    """Return π/2 − θ, from `cosine` = cos θ."""
    return torch.asin(cosine.clamp(-COSINE_LIMIT, COSINE_LIMIT))


# g(θ), as a function of cos θ.
ANGULAR_FUNCTIONS: dict[str, Formula] = {
    "linear": lambda cosine, c: _compute_complementary_angle(cosine) * (2 / pi),
    "cosine": lambda cosine, c: cosine,
    "sigmoid": lambda cosine, c: (
        _compute_tanh(_compute_complementary_angle(cosine) / (2 * c.k)) / torch.tanh(pi / (4 * c.k))
    ),
    "square_cosine": lambda cosine, c: cosine * cosine.abs(),
}


def compute_squared_norm(vectors: Tensor) -> Tensor:
    """Return Σx² over the last dimension of `vectors`, in at least fp32."""
    return vectors.to(torch.promote_types(vectors.dtype, torch.float32)).square().sum(dim=-1)


def apply_operator(
    products: Tensor, r: Tensor, coefficients: Coefficients, magnitude: str, angular: str, weighting: str
) -> Tensor:
    """Return h(r) · g(θ) [P, G, F] for P patches, from `products` = r cos θ [P, G, F] and `r` [P, G, 1]."""
    h = WEIGHTING_FUNCTIONS[weighting](MAGNITUDE_FUNCTIONS[magnitude], r, coefficients)
    g = ANGULAR_FUNCTIONS[angular](products * r.reciprocal(), coefficients)
    return (h * g).to(products.dtype)
