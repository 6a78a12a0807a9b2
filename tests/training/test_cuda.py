"""What the fakes of a GPU cannot show. These are skipped without one."""

from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import dirl
import every_command
import toy
from dirl.data import loader
from dirl.deployment.onnx_session import INPUT_NAME, open_session
from dirl.recipe.methods import METHODS
from dirl.training.cuda_graph import EAGER_STEPS

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

STEPS = 15
# The recipe has two stages of batch sizes.
REPLAYS = STEPS - 2 * EAGER_STEPS
ON_GPU = "train.device=cuda", f"train.steps={STEPS}"
PARTS = {
    **{method: [f"method={method}"] for method in METHODS},
    "bf16": ["pseudo_labels.threshold=0.3", "camera.effects=preset", "train.precision=bf16", "augment.invert=true"],
    "decoupled": ["model={backbone: dcnet, head: lgm}", "model.dcnet.project_every=5", "train.clip_norm=1"],
    "frozen": every_command.OVERRIDES_BY_KIND["frozen"],
    "fine-tuned": ["model={pretrained: true, head: rbf}", "pseudo_labels.neighbours=3", "train.optimiser=sgd"],
    "resnet": ["model={backbone: torchvision/resnet18, pretrained: false}", "train.lr=1e-4", "data.image_size=64"],
    "transformer": ["model={backbone: timm/vit_tiny_patch16_224, pretrained: false}", "data.image_size=32"],
}


@pytest.fixture
def replays(monkeypatch):
    """The graphs, once for each replay."""
    graphs, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: graphs.append(graph) or replay(graph))
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    return graphs


def measure_weight_distance(first, second):
    """The norm of the difference between two runs' weights, as a fraction of the first's."""
    a, b = (load_file(result.folder / "weights.safetensors") for result in (first, second))
    a, b = (torch.cat([state[name].flatten().double() for name in sorted(state)]) for state in (a, b))
    return float((a - b).norm() / a.norm())


@pytest.mark.parametrize("part", PARTS)
def test_a_graph_gives_the_eager_weights(data, replays, part):
    eager = toy.fit(*data, *ON_GPU, *PARTS[part], "train.cuda_graph=false")
    assert measure_weight_distance(eager, toy.fit(*data, *ON_GPU, *PARTS[part])) < 1e-4
    assert len(replays) == REPLAYS + EAGER_STEPS * part.startswith("source_")


def test_images_streamed_from_the_host_train_as_those_on_the_device(data, replays, monkeypatch):
    resident = toy.fit(*data, *ON_GPU)
    monkeypatch.setattr(loader, "CUDA_MEMORY_FRACTION", 0)
    assert measure_weight_distance(resident, toy.fit(*data, *ON_GPU)) < 1e-4
    assert len(replays) == 2 * REPLAYS


@pytest.mark.parametrize("kind", every_command.OVERRIDES_BY_KIND)
def test_every_command(data, replays, kind):
    every_command.run_every_command("cuda", 20, *data, *every_command.OVERRIDES_BY_KIND[kind])
    assert replays


def test_a_term_that_waits_for_the_device_trains_without_a_graph(data, replays):
    assert toy.fit(*data, *ON_GPU, "terms.triplet.loss=MarginLoss").outcome.test.count == 30
    assert not replays


def test_a_run_that_is_open_on_the_gpu_exports_what_it_predicts(data):
    run = dirl.load_run(toy.fit(*data, *ON_GPU, "train.precision=bf16").folder, "cuda")
    dirl.export(run, "model.onnx")
    (probabilities,) = open_session(Path("model.onnx").read_bytes()).run(
        ["probabilities"], {INPUT_NAME: np.load("test.npz")["images"]}
    )
    np.testing.assert_allclose(
        probabilities, [prediction.probabilities for prediction in run.predict("test.npz")], atol=1e-4
    )
