"""Partial fine-tuning: which modules of a backbone stay frozen when only its last blocks train."""

from torch import nn

from dirl.errors import DirlError


def count_blocks(backbone: nn.Module) -> int:
    """Count the transformer blocks of a timm vision transformer. Any other `backbone` has 0."""
    return len(backbone.get_submodule("blocks")) if type(backbone).__name__ == "VisionTransformer" else 0  # type: ignore[arg-type]


def freeze_early_blocks(backbone: nn.Module, trained_block_count: int) -> list[nn.Module]:
    """Freeze all of `backbone` before its last `trained_block_count` blocks, and return the frozen modules."""
    if not count_blocks(backbone):
        raise DirlError("model.trained_blocks needs a timm vision transformer. Set model.trained_blocks=null.")
    blocks = [*backbone.get_submodule("blocks").children()]
    for parameter in backbone.parameters(recurse=False):  # the class token and the position embedding
        parameter.requires_grad_(False)
    early_modules = [backbone.get_submodule("patch_embed"), backbone.get_submodule("norm_pre")]
    return [module.requires_grad_(False) for module in (*early_modules, *blocks[:-trained_block_count])]
