import json
import re
import shutil
import sys
from pathlib import Path

import cv2
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image
from torch import nn

import dirl
import toy
import toy_detection
from dirl.deployment import quantisation
from dirl.deployment.int8_evaluation import Int8Evaluation
from dirl.deployment.onnx_session import OnnxOutputs

DEPLOY_DOCS = Path(__file__).parents[2] / "docs/deploy.md"


# The operators that the exports use, all of which are in the support matrix of TensorRT 10.15's ONNX parser.
TENSORRT_OPERATORS = """
    Add And ArgMax Asin AveragePool BatchNormalization Cast Clip Concat Conv DepthToSpace Div Equal Erf Exp Expand Floor
    Gather GatherElements Gemm Greater GridSample HardSwish InstanceNormalization LayerNormalization Less Log MatMul Max
    MaxPool Min Mul Neg Not Or Pad Pow Reciprocal ReduceL2 ReduceMax ReduceMean ReduceMin ReduceSum Relu Reshape Resize
    ScatterElements Shape Sigmoid Slice Softmax Softplus Split Sqrt Squeeze Sub Tanh TopK Transpose Unsqueeze Where
"""


def list_input_consumers(model):
    """Return the types of the nodes that read the uint8 input. TensorRT accepts only Cast."""
    return sorted({node.op_type for node in model.graph.node if "images" in node.input})


def check_portability(file, images):
    """Check `file` against the rules of TensorRT and OpenCV 4, and run `images` in the installed OpenCV."""
    model = onnx.load(file)
    onnx.checker.check_model(model)
    assert (model.ir_version, [(opset.domain, opset.version) for opset in model.opset_import]) == (8, [("", 18)])
    assert {node.op_type for node in model.graph.node} <= {*TENSORRT_OPERATORS.split()}
    assert list_input_consumers(model) == ["Cast"]
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    for node in model.graph.node:
        if node.op_type.startswith(("Reduce", "TopK", "Squeeze", "Unsqueeze")):
            assert constants[node.input[1]].dims[:1] == [1] or node.op_type.startswith("Reduce")
        assert node.op_type != "Shape" or not node.attribute
    network = cv2.dnn.readNetFromONNX(file)
    network.setInput(images)
    outputs = network.forward([output.name for output in model.graph.output])
    for actual, expected in zip(outputs, onnxruntime.InferenceSession(file).run(None, {"images": images}), strict=True):
        np.testing.assert_allclose(actual.ravel(), expected.ravel(), rtol=2e-3, atol=1e-3)


def load_documented_code(monkeypatch):
    """Return the names that the manual's code defines for model.onnx, without dirl or torch."""
    namespace = {}
    with monkeypatch.context() as context:
        for name in ("dirl", "torch"):
            context.setitem(sys.modules, name, None)
        exec("\n".join(re.findall(r"```python\n(.*?)```", DEPLOY_DOCS.read_text("utf-8"), re.S)), namespace)
    return namespace


@pytest.mark.parametrize(
    "model",
    [
        "{backbone: convnet, head: lgm, head_options: {learn_variances: true}}",
        "{backbone: dcnet, head: rbf, dcnet: {angular: sigmoid}}",
        "{backbone: torchvision/resnet18, pretrained: false, normalise: fixed}",
        "{backbone: timm/test_vit, pretrained: false}",
    ],
)
def test_onnx_outputs_match_predict(data, model):
    directory = toy.fit(*data, f"model={model}", "data={image_size: 32, grey: true}", "train.steps=3").folder
    shutil.move(directory, "moved")
    for name in ("source.npz", "target.npz", "test.npz"):
        Path(name).unlink()
    shutil.rmtree(".cache")
    np.savez("new.npz", images=(images := toy.make_shapes(7, side=32)[0]))
    dirl.export(run := dirl.load_run("moved"), "model.onnx")
    probabilities, novelty = onnxruntime.InferenceSession("model.onnx").run(
        ["probabilities", "novelty"], {"images": images}
    )
    np.testing.assert_allclose(
        probabilities, [prediction.probabilities for prediction in run.predict("new.npz")], atol=1e-4
    )
    np.testing.assert_allclose(novelty, [prediction.novelty for prediction in run.predict("new.npz")], rtol=2e-3)
    check_portability("model.onnx", images[:1])
    assert [file.name for file in Path().glob("model*")] == ["model.onnx"]
    assert b"site-packages" not in Path("model.onnx").read_bytes()


def test_the_documented_code_classifies_a_file_without_dirl(cli, run, monkeypatch):
    assert cli("export", run, "--out", "model.onnx", "--calibrate", "test", "--max-novelty", "0.7").exit_code == 0
    Path("photos").mkdir()
    (exif := Image.Exif())[0x0112] = 6
    for index, pixels in enumerate(toy.make_shapes(12, seed=4, real=True)[0]):
        image = Image.fromarray(pixels).resize([(200, 150), (90, 131), (16, 16)][index // 4])
        image.save(f"photos/{index}.{('jpg', 'png')[index % 2]}", exif=exif)
    loaded_run, namespace = dirl.load_run(run, max_novelty=0.7).calibrated("test"), load_documented_code(monkeypatch)
    boxes = [(20, 30, 100, 70), (3.5, 0, 60.2, 148.7), (100, 120, 50, 80)]
    for prediction in [*loaded_run.predict("photos"), *loaded_run.predict("photos/0.jpg", boxes=boxes)]:
        assert namespace["classify"](prediction.path, prediction.box) == (
            prediction.label,
            pytest.approx(prediction.confidence, abs=1e-4),
            prediction.unknown,
        )
    metadata = namespace["session"].get_modelmeta().custom_metadata_map
    assert (json.loads(metadata["fit"]), json.loads(metadata["value_range"])) == ("pad", None)
    assert json.loads(metadata["max_novelty"]) == 0.7
    with pytest.raises(dirl.DirlError, match="above 0"):
        dirl.export(loaded_run, "other.onnx", max_novelty=0)


def test_an_exported_detector_finds_the_boxes_of_predict(cli, monkeypatch):
    directory = toy_detection.save_untrained_run(Path())
    assert "only in fp32" in cli("export", directory, "--out", "model.onnx", "--int8").stderr
    assert cli("export", directory, "--out", "model.onnx", "--threshold", "0.1").exit_code == 0
    run, detect = dirl.load_run(directory, threshold=0.1), load_documented_code(monkeypatch)["detect"]
    Image.open("frames/000.png").resize((90, 150)).save("frames/000.png")
    for file in sorted(Path("frames").iterdir())[:4]:
        expected = [
            (prediction.label, pytest.approx(prediction.confidence, abs=1e-4), pytest.approx(prediction.box, abs=0.06))
            for prediction in run.predict(file)
        ]
        assert list(detect(file)) == expected != []
    check_portability("model.onnx", np.array(Image.open("frames/001.png").resize((64, 48)))[None])


class InconsistentConv2d(nn.Conv2d):
    """A convolution whose output changes during export."""

    def forward(self, images):
        return super().forward(images) * (9 if torch.compiler.is_exporting() else 1)


def test_a_model_that_exports_incorrectly_is_not_written(data):
    directory = toy.fit(*data, backbone=(backbone := InconsistentConv2d(3, 4, 3))).folder
    with pytest.raises(dirl.DirlError, match="not written"):
        dirl.export(dirl.load_run(directory, backbone=backbone), "model.onnx")
    assert not list(Path().glob("model*"))


class TokenBackbone(nn.Module):
    """Convolutions followed by token-wise linear layers: both kinds of layer that int8 quantises."""

    def __init__(self):
        super().__init__()
        self.patches = nn.Sequential(nn.Conv2d(3, 8, 3, 2), nn.ReLU(), nn.Conv2d(8, 64, 3, 2))
        self.mlp = nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64, bias=False))

    def forward(self, images):
        return self.mlp(self.patches(images).flatten(2).transpose(1, 2)).mean(dim=1)


def test_int8_has_integer_weights_and_is_written_only_if_it_agrees_with_fp32(data, monkeypatch):
    directory = toy.fit(*data, "train={steps: 100, lr: 0.005}", backbone=(backbone := TokenBackbone())).folder
    run, (images, labels) = dirl.load_run(directory, backbone=backbone), toy.make_shapes(300, seed=9, real=True)
    evaluation = dirl.export(run, "int8.onnx", int8=True, images=(images, labels, toy.CLASSES)).int8
    assert (evaluation.count, evaluation.labelled) == (300 - 96, True)
    onnx_model = onnx.load("int8.onnx")
    onnx.checker.check_model(onnx_model)
    assert (onnx_model.ir_version, [opset.version for opset in onnx_model.opset_import if not opset.domain]) == (
        8,
        [18],
    )
    assert list_input_consumers(onnx_model) == ["Cast"]
    int8_shapes = [tensor.dims for tensor in onnx_model.graph.initializer if tensor.data_type == onnx.TensorProto.INT8]
    assert all(shape in int8_shapes for shape in ([64, 8, 3, 3], [64, 256], [256, 64]))
    probabilities, novelty = onnxruntime.InferenceSession("int8.onnx").run(None, {"images": images})
    expected = list(run.predict(images))
    assert np.abs(probabilities - [prediction.probabilities for prediction in expected]).mean() < 0.005
    assert np.mean((novelty > 1) == [prediction.unknown for prediction in expected]) > 0.95

    monkeypatch.setattr(quantisation, "MAX_QUANTISED_INPUT", 0.5)
    with pytest.raises(dirl.DirlError, match=r"differs too much from fp32.* On 30 real images"):
        dirl.export(run, "coarse.onnx", int8=True)
    assert not Path("coarse.onnx").exists()


def test_int8_needs_real_images(cli, run):
    np.savez("few.npz", images=toy.make_shapes(9)[0])
    assert "30 real images or more" in cli("export", run, "--out", "m.onnx", "--int8", "--images", "few.npz").stderr
    recipe = run / "recipe.yaml"
    recipe.write_text(recipe.read_text().replace("/target", "/missing"))
    assert "as --images" in cli("export", run, "--out", "m.onnx", "--int8").stderr


@pytest.mark.parametrize(("labels", "loss"), [([0, 0, 1, 1], 0.25), ([0, 1, 1, 1], -0.25), ([-1] * 4, 0.2 / 4)])
def test_int8_accuracy_loss_uses_labels_or_else_fp32_probabilities(labels, loss):
    fp32_probabilities = np.array([[0.9, 0.1], [0.6, 0.4], [0.2, 0.8], [0.1, 0.9]])
    int8_probabilities = np.array([[0.9, 0.1], [0.4, 0.6], [0.2, 0.8], [0.1, 0.9]])
    evaluation = Int8Evaluation.from_outputs(
        OnnxOutputs(fp32_probabilities, np.zeros(4), 2),
        OnnxOutputs(int8_probabilities, np.arange(4), 1),
        np.array(labels),
    )
    assert (evaluation.loss, evaluation.same_label, evaluation.same_unknown, evaluation.passed) == (
        pytest.approx(loss),
        0.75,
        0.5,
        False,
    )
