"""What a CUDA graph needs of the step, checked on the CPU."""

from copy import deepcopy

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import toy
from dirl.data import loader
from dirl.training.muon import is_filter_bank

HOST_TRAFFIC = ("_local_scalar_dense", "nonzero", "masked_select", "unique", "is_nonzero", "lift_fresh", "aten.equal")


class Recorder(TorchDispatchMode):
    """Every operation, with the shapes of its tensors and the values of its other arguments."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        options = options or {}
        result = operation(*arguments, **options)
        if "profiler" not in str(operation):
            leaves = tree_leaves((arguments, options, result))
            self.calls.append((str(operation), [(x.shape, x.dtype) if torch.is_tensor(x) else x for x in leaves]))
        return result


@pytest.mark.parametrize(
    "overrides",
    [
        ["augment={flip: true, flip_vertical: true, invert: true}", "train.precision=bf16"],
        ["method=dann", "data.shots=0", "model.head=rbf", "train.optimiser=sgd"],
        ["method=cdan", "terms={a: {loss: mcc}, b: {loss: mme}}", "data.class_prior=[1, 2, 0]"],
        ["method=source_only", "data.source=drawings", "augment.background_folder=drawings"],
        [
            "model.backbone=dcnet",
            "model.dcnet.project_every=2",
            "model={head: lgm, head_options: {learn_variances: 1}}",
        ],
    ],
)
def test_every_step_is_the_same_operations_with_no_host_traffic(data, overrides):
    images, labels = toy.make_shapes(3)
    toy.save_class_directories(
        "drawings", np.concatenate([images, (images[..., :1] > 80) * np.uint8(255)], axis=3), labels
    )
    trainer, batches = toy.start_training(*data, *overrides, "train.lend=0")
    trainer.train_step(next(batches))
    traces = []
    for inputs in batches:
        with Recorder() as recorder:
            trainer.train_step(inputs)
        traces.append(recorder.calls)
    assert all(trace == traces[0] for trace in traces)
    names = [name for name, _ in traces[0]]
    assert not [name for name in names if any(word in name for word in HOST_TRAFFIC)]
    for name, leaves in traces[0]:
        assert not name.startswith("aten.index") or torch.bool not in tree_leaves(leaves)
    layers = sum(map(is_filter_bank, trainer.task.model.parameters()))
    assert names.count("aten.convolution.default") == names.count("aten.convolution_backward.default") == layers


@pytest.mark.parametrize(
    ("overrides", "rows"),
    [
        ([], 12 + 6 + 8),
        (["data.shots=0"], 12 + 8),
        (["pseudo_labels.enabled=false"], 12 + 6 + 8),
        *(([f"method={name}"], 12 + 6 + 8) for name in ("dann", "cdan", "mcc", "mme")),
        (["method=fixmatch"], 12 + 6 + 8),
        (["method=source_target"], 12 + 6),
        (["method=source_only"], 12),
    ],
)
def test_one_forward_pass_over_only_the_streams_that_the_method_needs(data, overrides, rows):
    trainer, batches = toy.start_training(*data, *overrides, "train.lend=0")
    inputs_seen = []
    trainer.task.model.backbone.register_forward_pre_hook(lambda _, arguments: inputs_seen.append(arguments[0]))
    trainer.train_step(next(batches))
    assert [len(images) for images in inputs_seen] == [rows]
    assert inputs_seen[0].is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("method=dirl", [(18, 6, 2)] * 2 + [(12, 6, 8)] * 3),
        ("method=dann", [(18, 6, 2)] * 2 + [(12, 6, 8)] * 3),
        ("method=source_target", [(18, 6, 0)] * 5),
        ("train.delay=0", [(12, 6, 8)] * 5),
        ("train.lend=0.99", [(19, 6, 1)] * 2 + [(12, 6, 8)] * 3),
    ],
)
def test_unlabelled_rows_go_to_the_source_while_no_term_learns_from_them(data, override, expected):
    trainer, batches = toy.start_training(*data, "train.steps=5", override)
    inputs_seen = []
    trainer.task.loss.objective.register_forward_pre_hook(lambda _, arguments: inputs_seen.append(arguments[0]))
    for inputs in batches:
        trainer.train_step(inputs)
    assert [(item.source.sum(), item.labelled.sum(), item.strong.sum()) for item in inputs_seen] == expected


def test_schedules_and_the_weight_average(data):
    trainer, batches = toy.start_training(
        *data, "train={steps: 10, lr: 0.1, warmup: 0.2, delay: 0.2, ramp: 0.4, average: 0.4}", "train.schedule=cosine"
    )
    expected = deepcopy(trainer.task.model.state_dict())
    for count, inputs in enumerate(batches):
        logged = trainer.train_step(inputs)
        rate = 0.1 * min(1, (count + 1) / 2) * (1 + np.cos(np.pi * count / 10)) / 2
        assert float(trainer.optimiser.optimisers[0].param_groups[0]["lr"]) == pytest.approx(rate, rel=1e-4)
        assert logged["schedule/ramp"] == np.clip((count - 1) / 4, 0, 1)
        for name, live in trainer.task.model.state_dict().items():
            expected[name] = 0.75 * expected[name] + 0.25 * live if live.is_floating_point() else expected[name]
    torch.testing.assert_close(trainer.task.ema_model.state_dict(), expected)


def test_pretrained_layers_variances_and_filters_get_their_own_rules(data):
    head = "model={head: lgm, head_options: {learn_variances: true}}"
    trainer, _ = toy.start_training(*data, "model.backbone=dcnet", "model.pretrained=true", head, "train.lr=1")
    groups = [group for optimiser in trainer.optimiser.optimisers for group in optimiser.param_groups]
    setting_of = {
        item: (round(float(group["lr"]), 4), group["weight_decay"]) for group in groups for item in group["params"]
    }
    model = trainer.task.model
    assert setting_of[model.backbone[0].weight] == (0.01, 0)
    assert setting_of[model.bottleneck[0].weight] == (1, 0.05)
    assert setting_of[model.head.spread] == (0.1, 0)
    assert all(parameter in setting_of for parameter in trainer.task.loss.objective.parameters())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize("model", ["{head: linear}", "{backbone: dcnet, head: lgm}"])
def test_a_replayed_graph_trains_like_the_eager_step(data, model, caplog):
    settings = *data, f"model={model}", "train={device: cuda, steps: 8, lr: 1e-3, optimiser: sgd}"
    graphed, eager = (toy.fit(*settings, f"train.cuda_graph={flag}").model for flag in ("true", "false"))
    assert "without a CUDA graph" not in caplog.text
    torch.testing.assert_close(graphed.state_dict(), eager.state_dict(), atol=1e-3, rtol=1e-2)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_each_replay_has_a_fresh_batch_fresh_views_and_the_next_schedule_values(data):
    trainer, batches = toy.start_training(
        *data, "train={device: cuda, steps: 12, lr: 1e-12, delay: 0, ramp: 1}", device="cuda"
    )
    inputs, update = next(batches), trainer.wrap_in_cuda_graph()
    logged = [{tag: value.tolist() for tag, value in update(inputs).items()} for _ in range(8)][4:]
    for tag in ("loss/source_classification", "schedule/lr", "schedule/ramp"):
        assert len({item[tag] for item in logged}) == 4
    blank = update(inputs._replace(source=inputs.source * 0))["loss/source_classification"]
    assert update.static_inputs.source.eq(0).all()
    assert float(blank) not in [item["loss/source_classification"] for item in logged]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_streaming_to_a_gpu_trains_like_resident_data(data, monkeypatch):
    settings = *data, "train={device: cuda, steps: 8, lr: 1e-3, optimiser: sgd}"
    resident = toy.fit(*settings).model
    monkeypatch.setattr(loader, "CUDA_MEMORY_FRACTION", 0)
    torch.testing.assert_close(toy.fit(*settings).model.state_dict(), resident.state_dict(), atol=1e-3, rtol=1e-2)
