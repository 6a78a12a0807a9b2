"""The whole model: normalisation, backbone, bottleneck and head."""

import torch
from torch import Tensor, nn

from dirl.models.heads.head import Head
from dirl.models.normalise import Greyscale
from dirl.models.pooling import PoolFunction, pool_output


class Classifier(nn.Module):
    """Maps images [N, 3, H, W] in [0, 1] to pooled outputs [N, C], then features [N, D], then logits [N, K]."""

    def __init__(
        self,
        normalise: nn.Module,
        backbone: nn.Module,
        bottleneck: nn.Module,
        head: Head,
        feature_dim: int,
        grey: bool,
        pool: PoolFunction = pool_output,
    ) -> None:
        super().__init__()
        self.feature_dim = feature_dim
        self.pool = pool
        self.colour = Greyscale() if grey else nn.Identity()
        self.normalise, self.backbone, self.bottleneck, self.head = normalise, backbone, bottleneck, head

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def pooled_dim(self) -> int:
        """The dimension C of the backbone's pooled output."""
        return next(self.bottleneck.parameters()).shape[1]

    def extract_pooled(self, images: Tensor, bf16: bool = False) -> Tensor:
        """Return the backbone's pooled output [N, C] for `images`, computed under autocast if `bf16`."""
        images = self.normalise(self.colour(images)).contiguous(memory_format=torch.channels_last)
        # Autocast's weight cache would go stale inside a CUDA graph.
        with torch.autocast(images.device.type, torch.bfloat16, enabled=bf16, cache_enabled=False):
            return self.pool(self.backbone, images).to(images.dtype)

    def features(self, images: Tensor) -> Tensor:
        """Return the features z [N, D] of `images`, in which the domains are aligned."""
        return self.bottleneck(self.extract_pooled(images))

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.features(images))
