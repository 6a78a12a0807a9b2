"""Decoupled convolution and linear layers, with their filter constraints."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from dirl.models.dcnet.functions import Coefficients, apply_operator, compute_squared_norm
from dirl.models.regularised import ParameterOptions, RegularisedModule
from dirl.recipe.training import DcnetConfig

EPSILON = 1e-4
# The final momentum of the running mean of r. Until then, its window is a tenth of the updates so far.
MOMENTUM = 0.999
MIN_K = 0.01


class DecoupledLayer(RegularisedModule):
    """The base class of the decoupled layers. `options` are the fields of `DcnetConfig`.

    r = √(‖x‖² + ε), for a patch x
    ρ_c = (t_c² + ε) · mean(r), for filter c, over the batch in training and as a running mean in evaluation
    output_c = h(r) · g(θ_c) + bias_c
    """

    weight: nn.Parameter
    bias: nn.Parameter | None
    alpha: Tensor
    beta: Tensor
    k: Tensor
    t: Tensor  # [outputs]: parametrises each filter's radius ρ
    mean_r: Tensor  # the running mean of r
    updates: Tensor  # the number of updates of `mean_r`

    def __init__(self, weight_shape: tuple[int, ...], groups: int, bias: bool, options: dict[str, Any]) -> None:
        super().__init__()
        self.config, self.groups = DcnetConfig(**options), groups
        # `fuse_decoupled_layers` replaces these with their compiled forms for long runs.
        self.compute_squared_norm, self.apply_operator = compute_squared_norm, apply_operator
        self.weight = nn.Parameter(functional.normalize(torch.randn(weight_shape).flatten(1)).view(weight_shape))
        self.bias = nn.Parameter(torch.zeros(weight_shape[0])) if bias else None
        for name in ("alpha", "beta", "k"):
            self._register_coefficient(name, torch.tensor(getattr(self.config, name)), name in self.config.learn)
        self._register_coefficient("t", torch.ones(weight_shape[0]), "radius" in self.config.learn)
        self.register_buffer("mean_r", torch.ones(()))
        self.register_buffer("updates", torch.zeros((), dtype=torch.int64))

    def get_parameter_options(self) -> dict[str, ParameterOptions]:
        return {name: ParameterOptions(decay=False) for name, _ in self.named_parameters()}

    def compute_penalty(self) -> Tensor | None:
        """Return `orthonormality` · ‖WᵀW − I‖², summed over the groups."""
        if not self.config.orthonormality:
            return None
        filters = self.weight.flatten(1).unflatten(0, (self.groups, -1))
        identity = torch.eye(filters.shape[1], device=filters.device)
        return self.config.orthonormality * (filters @ filters.mT - identity).square().sum()

    @torch.no_grad()
    def apply_constraints(self, step: Tensor) -> None:
        """Project the filters to unit norm every `project_every` steps, as a large norm slows a filter's rotation.

        The weighted variants use the norm, so they are not projected.
        """
        config = self.config
        if config.project_every and config.weighting == "none" and not config.weighted_gradients:
            self.weight.div_(torch.where(step % config.project_every == 0, _compute_filter_norms(self.weight), 1))

    def _register_coefficient(self, name: str, initial_value: Tensor, is_learnable: bool) -> None:
        if is_learnable:
            self.register_parameter(name, nn.Parameter(initial_value))
        else:
            self.register_buffer(name, initial_value)

    def _normalise_filters(self) -> tuple[Tensor, Tensor]:
        """Return the filters scaled to unit norm, and their norms."""
        weight: Tensor = self.weight
        if self.config.weighted_gradients:
            # The same value, with each filter's gradient multiplied by its norm.
            weight = weight.detach() + (weight - weight.detach()) * _compute_filter_norms(weight.detach())
        norms = _compute_filter_norms(weight)
        return weight / norms, norms

    def _compute_radius(self, r: Tensor) -> Tensor:
        """Return ρ [groups, outputs / groups]. In training mode, also update the running mean of `r`."""
        mean_r = r.mean() if self.training else self.mean_r
        if self.training:
            rate = (10 / (self.updates + 10)).clamp(min=1 - MOMENTUM)
            self.mean_r.add_((mean_r.detach() - self.mean_r) * rate)
            self.updates += 1
        return ((self.t.square() + EPSILON) * mean_r).view(self.groups, -1)

    def _compute_outputs(self, products: Tensor, squared_r: Tensor, filter_norms: Tensor) -> Tensor:
        """Return [..., outputs] from the `products` [..., outputs] with unit filters, and `squared_r` [..., groups]."""
        r = (squared_r + EPSILON).sqrt().reshape(-1, self.groups, 1)
        radius = self._compute_radius(r)
        coefficients = Coefficients(
            alpha=self.alpha,
            beta=self.beta,
            k=self.k.clamp(min=MIN_K),
            radius=radius,
            inverse_radius=radius.reciprocal(),
            filter_norm=filter_norms.view(self.groups, -1),
        )
        config, grouped = self.config, products.reshape(r.shape[0], self.groups, -1)
        outputs = self.apply_operator(grouped, r, coefficients, config.magnitude, config.angular, config.weighting)
        outputs = outputs.reshape(products.shape)
        return outputs if self.bias is None else outputs + self.bias.to(outputs.dtype)


def _compute_filter_norms(weight: Tensor) -> Tensor:
    return torch.linalg.vector_norm(weight, dim=tuple(range(1, weight.ndim)), keepdim=True).clamp(min=1e-12)


class DecoupledLinear(DecoupledLayer):
    """A decoupled `nn.Linear`, from [..., in_features] to [..., out_features]."""

    def __init__(self, in_features: int, out_features: int, bias: bool = False, **options: Any) -> None:
        super().__init__((out_features, in_features), 1, bias, options)

    def forward(self, inputs: Tensor) -> Tensor:
        filters, norms = self._normalise_filters()
        return self._compute_outputs(functional.linear(inputs, filters), self.compute_squared_norm(inputs), norms)


class DecoupledConv2d(DecoupledLayer):
    """A decoupled `nn.Conv2d`, with the same arguments. ‖x‖² is a box filter over Σ_c x², which avoids unfolding."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | tuple[int, int],
        stride: int | tuple[int, int] = 1,
        padding: int | tuple[int, int] | str = 0,
        dilation: int | tuple[int, int] = 1,
        groups: int = 1,
        bias: bool = False,
        padding_mode: Any = "zeros",
        **options: Any,
    ) -> None:
        # A convolution on the meta device validates the arguments and expands them to pairs.
        conv = nn.Conv2d(
            in_channels, out_channels, kernel_size, stride, padding, dilation, groups, False, padding_mode, "meta"
        )
        super().__init__(tuple(conv.weight.shape), groups, bias, options)
        self.stride, self.dilation, self.kernel_size = conv.stride, conv.dilation, conv.kernel_size
        self.padding_mode = "constant" if padding_mode == "zeros" else padding_mode
        self.kernel_spans = [step * (size - 1) for step, size in zip(conv.dilation, conv.kernel_size, strict=True)]
        if isinstance(conv.padding, str):
            total_padding = self.kernel_spans if conv.padding == "same" else [0, 0]
        else:
            total_padding = [2 * side for side in conv.padding]
        # Left, right, top and bottom, as `functional.pad` takes them.
        self.side_padding = [side for total in reversed(total_padding) for side in (total // 2, total - total // 2)]

    def forward(self, images: Tensor) -> Tensor:
        filters, norms = self._normalise_filters()
        left, right, top, bottom = self.side_padding
        if self.padding_mode == "constant" and (left, top) == (right, bottom):
            padded, padding = images, (top, left)
        else:
            padded, padding = functional.pad(images, self.side_padding, self.padding_mode), (0, 0)
        products = functional.conv2d(padded, filters, None, self.stride, padding, self.dilation, self.groups)
        squared_r = self._compute_squared_patch_norms(images)
        outputs = self._compute_outputs(products.permute(0, 2, 3, 1), squared_r.permute(0, 2, 3, 1), norms)
        return outputs.permute(0, 3, 1, 2)

    def _compute_squared_patch_norms(self, images: Tensor) -> Tensor:
        """Return ‖x‖² [N, groups, h, w] for each patch x of `images` [N, C, H, W]."""
        batch_size, channel_count, height, width = images.shape
        pixels = images.permute(0, 2, 3, 1).reshape(-1, channel_count // self.groups)
        energy = self.compute_squared_norm(pixels).view(batch_size, height, width, self.groups).permute(0, 3, 1, 2)
        return self._apply_box_filter(functional.pad(energy, self.side_padding, self.padding_mode))

    def _apply_box_filter(self, energy: Tensor) -> Tensor:
        """Sum shifted copies of `energy`, vertically then horizontally. Unlike pooling, this supports dilation."""
        for axis, span, step, stride in zip((2, 3), self.kernel_spans, self.dilation, self.stride, strict=True):
            shifted = [energy.narrow(axis, start, energy.shape[axis] - span) for start in range(0, span + 1, step)]
            energy = sum(shifted[1:], shifted[0])[(*[slice(None)] * axis, slice(None, None, stride))]
        return energy
