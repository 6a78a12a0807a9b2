from http.client import IncompleteRead
from types import SimpleNamespace

import httpx2
import pytest
import timm
import torchvision

from dirl import DirlError
from dirl.models.backbones import siglip
from dirl.models.backbones.libraries import build_library_backbone
from dirl.recipe.training import ModelConfig

NETWORK_ERRORS = [
    httpx2.RemoteProtocolError("peer closed connection without sending complete message body"),
    httpx2.ReadTimeout(""),
    IncompleteRead(b"", 9),
    ConnectionResetError("reset by peer"),
    RuntimeError('invalid hash value (expected "a", got "b")'),
]


def mock_downloads(monkeypatch, error):
    def raise_error(*_, **__):
        raise error

    loader = SimpleNamespace(from_pretrained=raise_error)
    transformers = SimpleNamespace(SiglipVisionModel=loader, AutoTokenizer=loader)
    monkeypatch.setattr(siglip, "_import_transformers", lambda _: transformers)
    monkeypatch.setattr(timm, "create_model", raise_error)
    monkeypatch.setattr(torchvision.models, "get_model", raise_error)


@pytest.mark.parametrize("error", NETWORK_ERRORS, ids=lambda error: type(error).__name__)
def test_a_dropped_download_names_the_remedy(monkeypatch, error):
    mock_downloads(monkeypatch, error)
    for name in ("timm/resnet18", "torchvision/resnet18", "siglip/base-patch16-224"):
        with pytest.raises(DirlError, match=rf"download of {name} failed \(.+\)\. .*run the same command again"):
            build_library_backbone(ModelConfig(backbone=name), (32, 32), download=True)
    with pytest.raises(DirlError, match=r"pseudo_labels\.names: the download .* failed"):
        siglip.encode_texts("base-patch16-224", ["a bolt"])


def test_a_wrapped_network_error_is_recognised(monkeypatch):
    error = OSError("cannot load the tokeniser")
    error.__cause__ = httpx2.ConnectError("no route")
    mock_downloads(monkeypatch, error)
    with pytest.raises(DirlError, match="Check the network connection"):
        siglip.encode_texts("base-patch16-224", ["a bolt"])


def test_other_errors_are_not_reported_as_network_errors(monkeypatch):
    mock_downloads(monkeypatch, TypeError("unexpected keyword"))
    with pytest.raises(DirlError, match="cannot build timm/resnet18"):
        build_library_backbone(ModelConfig(backbone="timm/resnet18"), (32, 32), download=True)
