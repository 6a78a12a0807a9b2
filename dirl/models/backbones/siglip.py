"""SigLIP (Zhai et al., ICCV 2023), whose image and text encoders share an embedding space. Needs the extra `names`."""

from types import ModuleType

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from dirl.errors import DirlError, format_choices
from dirl.models.backbones.download_errors import translate_download_errors

# The image size that each checkpoint was trained at.
IMAGE_SIZES = {f"base-patch16-{size}": size for size in (224, 256, 384, 512)}
TEXT_BATCH_SIZE = 64


class SiglipImageEncoder(nn.Module):
    """Maps images [N, 3, H, W] in [−1, 1] to embeddings [N, 768]."""

    def __init__(self, name: str, download: bool) -> None:
        super().__init__()
        transformers = _import_transformers(name)
        if download:
            self.encoder = transformers.SiglipVisionModel.from_pretrained(_get_repository_id(name), use_kernels=False)
        else:
            self.encoder = transformers.SiglipVisionModel(transformers.SiglipVisionConfig(image_size=IMAGE_SIZES[name]))

    def forward(self, images: Tensor) -> Tensor:
        return self.encoder(images, interpolate_pos_encoding=True).pooler_output


@torch.no_grad()
def encode_texts(name: str, texts: list[str]) -> Tensor:
    """Return unit embeddings [N, 768] of `texts` from the checkpoint `name`. Each text is truncated to 64 tokens."""
    transformers = _import_transformers(name)
    with translate_download_errors("pseudo_labels.names", f"siglip/{name}", "start from recipes/photos.yaml"):
        tokeniser = transformers.AutoTokenizer.from_pretrained(_get_repository_id(name))
        encoder = transformers.SiglipTextModel.from_pretrained(_get_repository_id(name), use_kernels=False).eval()
    # The encoder pools the last position, and was trained on text padded to the full length.
    tokens = tokeniser(texts, padding="max_length", truncation=True, return_tensors="pt").input_ids
    return normalize(torch.cat([encoder(batch).pooler_output for batch in tokens.split(TEXT_BATCH_SIZE)]))


def _get_repository_id(name: str) -> str:
    return f"google/siglip-{name}"


def _import_transformers(name: str) -> ModuleType:
    if name not in IMAGE_SIZES:
        raise DirlError(f"model.backbone: there is no siglip/{name}. {format_choices(name, IMAGE_SIZES)}")
    try:
        import transformers
    except ImportError:
        raise DirlError("SigLIP needs the extra 'names'. In dirl's directory, run: pip install '.[names]'") from None
    # Loading one of the two encoders would list every weight of the other as unexpected.
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers
