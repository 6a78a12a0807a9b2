"""The names that the user docs of 0.2.0 to 0.6.2 show, written out so that they keep working if the docs change.

Older run directories are tested in `tests/runs/test_migrations.py`, and TensorBoard tags in `test_commands.py`.
"""

import inspect
import json
from functools import reduce
from importlib.metadata import entry_points
from operator import getitem
from pathlib import Path
from pkgutil import resolve_name

import numpy as np
import onnxruntime
import pytest
import torch
import trimesh
from torch import nn

import dirl
import toy
from dirl.adapt.objective import Objective
from dirl.models.build import build_model
from dirl.recipe.bundled import is_dataset_name

STORED_RECIPE = Path(__file__).parents[1] / "runs/run_0_2_0/recipe.yaml"
# By section. `extends` and `augment.at_most` are not stored in a resolved recipe, so they have their own test.
RECIPE_KEYS = {
    "": "name output method baselines terms",
    "data.": "source target labelled shots test class_prior image_size fit grey source_format target_format "
    "source_include target_include source_range target_range target_region descriptions class_names columns "
    "max_frames depth alpha skip_bad",
    "data.boxes.": "margin min_size max_occlusion",
    "render.": "views size up resting elevation roll colours scale seed",
    "augment.": "flip flip_vertical invert rotation scale stretch shear shift edges grey colour contrast brightness "
    "thickness blur sharpen noise cutout strong_share weak backdrop backgrounds background_folder object_size "
    "object_shade framing clutter resolution real_backgrounds",
    "camera.": "effects share pool",
    "pseudo_labels.": "enabled threshold balance starved neighbours names",
    "model.": "backbone backbone_options width pretrained weights frozen decouple normalise pool features "
    "feature_norm head head_options",
    "model.dcnet.": "magnitude angular weighting alpha beta k learn project_every weighted_gradients orthonormality",
    "frozen.": "views images",
    "train.": "steps seed device precision cuda_graph fuse lend focus optimiser lr weight_decay clip_norm "
    "pretrained_lr schedule warmup delay ramp average checkpoint_seconds",
    "train.batch.": "source labelled unlabelled",
    "log.": "curve_points snapshots embedded report",
}
FORMATS = "auto folder named_files bop coco cvat datumaro label_studio labelme replicator unity voc voc_masks yolo"
COLUMNS = "path label x y w h x2 y2 cx cy xywh xyxy frame split"
# Values are separated by spaces, so `:_` stands for a colon and a space.
RECIPE_VALUES = {
    "method": "dirl fixmatch dann cdan mcc mme source_target source_only",
    "baselines": "source_only [source_only,source_target]",
    "data.source": "[a/,b.npz]",
    "data.class_prior": "uniform [1,2,3] {good:_95,dent:_5}",
    "data.image_size": "8 2048 [32,48]",
    "data.fit": "pad stretch crop",
    "data.grey": "auto true false",
    "data.source_format": FORMATS,
    "data.target_format": "auto folder",
    "data.source_include": "rgb_*.png",
    "data.target_range": "[0,4095]",
    "data.target_region": "[0,0,8,8]",
    "data.descriptions": "{PN-4711:_nut}",
    "data.class_names": "{barel:_barrel,mug:_unknown,floor:_null}",
    "data.columns": "{" + ",".join(f"{column}:_{column}" for column in COLUMNS.split()) + "}",
    "data.columns.x": "none",
    "data.depth": "auto true false",
    "data.alpha": "auto transparency ignore",
    "render": "{resting:_true,elevation:_[25,90]}",
    "render.up": "x y z -x -y -z",
    "render.colours": "auto own random",
    "render.scale": "auto each shared",
    "augment.rotation": "0 360",
    "augment.edges": "reflect repeat",
    "augment.object_size": "1 [0.5,0.9]",
    "augment.backdrop": "keep remove",
    "augment.framing": "free box",
    "camera.effects": "preset [preset,{ISONoise:_{p:_0.3}}]",
    "pseudo_labels.enabled": "false",
    "pseudo_labels.threshold": "0.5",
    "pseudo_labels.balance": "0 3",
    "pseudo_labels.starved": "0.2",
    "pseudo_labels.neighbours": "0 10",
    "model.frozen": "auto true false",
    "model.normalise": "auto channel image fixed none",
    "model.pool": "auto own centre layout colour layout_colour",
    "model.dcnet.magnitude": "sphere ball tanh linear segmented log mixed",
    "model.dcnet.angular": "linear cosine sigmoid square_cosine",
    "model.dcnet.weighting": "none linear joint separate",
    "model.dcnet.learn": "[radius,alpha,beta,k]",
    "train.device": "auto cuda cuda:1 mps cpu",
    "train.precision": "auto bf16 fp32",
    "train.fuse": "auto true false",
    "train.optimiser": "adamw sgd muon",
    "train.schedule": "cosine constant trapezoid",
    "train.clip_norm": "5 null",
}
RECIPES = (
    "digits_semi digits_unsup small_images small_images_gpu photos named_objects visda2017 office31 office_home "
    "detection"
)
PAPER_DOMAIN_PAIRS = "mnist_mnist_m mnist_svhn mnist_usps svhn_mnist usps_mnist usps_svhn"
DATASETS = "fonts sklearn_digits mnist usps svhn mnist_m visda2017 office31 office_home sklearn_digits:test"
BACKBONES = "convnet dcnet contrast_net chroma_net lenet dirl_digits resnet32 dcnet_resnet32"
IMPORTS = {
    "dirl": "DirlError adapt_run check compare evaluate export fit load_recipe load_run render shift suggest "
    "update_run",
    "dirl.adapt": "Batch Losses Stream Term masked_mean ConditionalAlignment MarginalAlignment PseudoLabeller "
    "TripletDistributionLoss Stream.UNLABELLED Term.streams Term.ramped Term.capturable",
    "dirl.models.heads": "Head Head.loss",
    "dirl.models.dcnet": "DecoupledConv2d DecoupledLinear decouple",
}
PARAMETERS = {
    "dirl:load_run": "device precision overrides backbone head max_novelty threshold",
    "dirl:fit": "recipe backbone resume",
    "dirl:compare": "recipes methods seeds out",
    "dirl:export": "run out int8 images",
    "dirl:suggest": "target",
    "dirl:shift": "out run overrides",
    "dirl.adapt:Batch": "features logits labels strong",
    "dirl.adapt:PseudoLabeller": "prior balance",
    "dirl.adapt:TripletDistributionLoss": "sigma_squared margin divide_by_batch",
    "dirl.models.dcnet:decouple": "network",
}
COMMAND_OPTIONS = {
    "check": "--out",
    "render": "--out --views --size --up --resting --elevation --roll --colours --scale --seed",
    "train": "--resume",
    "adapt": "--out --resume",
    "compare": "--methods --seeds --out",
    "eval": "--out --max-novelty --threshold --calibrate --skip-bad --device --backbone --head",
    "predict": "--out --overlay --max-novelty --threshold "
    "--probabilities --fp32 --calibrate --skip-bad --overwrite --device --backbone --head",
    "suggest": "--out --count --target --overwrite --device --backbone --head",
    "export": "--out --max-novelty --threshold --int8 --images --calibrate --skip-bad --overwrite --backbone --head",
    "shift": "--out --run --backbone --head",
    "update": "--labels --add --remove --out",
    "cache": "--clear",
}
CUSTOM_COMPONENTS = """
import torch
from torch import nn
from torch.nn.functional import cross_entropy, normalize

from dirl.adapt import Batch, Losses, Stream, Term, masked_mean
from dirl.models.heads import Head


def small_net(channels: int = 16) -> nn.Module:
    return nn.Sequential(nn.Conv2d(3, channels, 5, stride=2), nn.BatchNorm2d(channels), nn.ReLU())


class CosineHead(Head):
    def __init__(self, features: int, classes: int, scale: float = 10.0):
        super().__init__()
        self.weight, self.scale = nn.Parameter(torch.randn(classes, features)), scale

    def forward(self, features):
        return self.scale * normalize(features) @ normalize(self.weight).T

    def loss(self, features, logits, labels):
        return cross_entropy(logits, labels, reduction="none", label_smoothing=0.1)


class Entropy(Term):
    streams = Stream.UNLABELLED
    ramped = True
    capturable = True

    def forward(self, batch: Batch) -> Losses:
        entropy = -(batch.logits.softmax(1) * batch.logits.log_softmax(1)).sum(1)
        return Losses({"entropy": masked_mean(entropy, batch.strong)})
"""


def read_metrics(directory):
    return json.loads(Path(directory, "metrics.json").read_text("utf-8"))


def find_missing_files(directory, names):
    return [name for name in names.split() if not Path(directory, name).exists()]


def test_every_recipe_key_is_accepted():
    settings = dirl.load_recipe(STORED_RECIPE).model_dump(mode="json")
    keys = [section + name for section, names in RECIPE_KEYS.items() for name in names.split()]
    overrides = {key: reduce(getitem, key.split("."), settings) for key in keys}
    assert dirl.load_recipe(STORED_RECIPE, overrides).train.steps == settings["train"]["steps"]


def test_unstored_recipe_keys_are_accepted():
    Path("mine.yaml").write_text("{extends: recipes/digits_semi.yaml, augment: {at_most: {blur: 0.25}}}")
    recipe = dirl.load_recipe("mine.yaml")
    assert (recipe.data.shots, recipe.augment.blur) == (1, 0.25)


def test_every_recipe_value_is_accepted():
    for key, values in RECIPE_VALUES.items():
        for value in values.split():
            assert dirl.load_recipe(STORED_RECIPE, [f"{key}={value.replace(':_', ': ')}"]).name


def test_every_recipe_and_dataset_exists(data):
    assert all(map(is_dataset_name, DATASETS.split()))
    paper_recipes = [f"dirl_{pair}_{shots}" for pair in PAPER_DOMAIN_PAIRS.split() for shots in (1, 5, 10)]
    paper_recipes += ["lgm_mnist", "rbf_mnist", "dcnet_mnist"]
    for name in [*RECIPES.split(), *(f"paper/{stem}" for stem in paper_recipes)]:
        assert dirl.load_recipe(f"recipes/{name}.yaml", data).name == Path(name).name


def test_every_import_and_parameter_exists():
    assert all(resolve_name(f"{module}:{name}") is not None for module in IMPORTS for name in IMPORTS[module].split())
    for function, names in PARAMETERS.items():
        assert set(names.split()) <= inspect.signature(resolve_name(function)).parameters.keys(), function


def test_every_command_and_option_exists(cli):
    assert {"dirl", "dirl-train"} <= entry_points(group="console_scripts").names
    for command, options in COMMAND_OPTIONS.items():
        assert set(options.split()) <= set(cli(command, "--help").stdout.split()), command


@pytest.mark.parametrize(
    "model_yaml",
    [
        *(f"backbone: {name}" for name in BACKBONES.split()),
        "head: linear, head_options: {hidden: [4]}",
        "head: rbf, head_options: {gamma: 2, scale: 5}",
        "head: lgm, head_options: {margin: 0.2, likelihood_weight: 0.1, priors: [1, 2, 3], learn_variances: true, "
        "variance_floor: 0.1}",
    ],
)
def test_every_backbone_and_head_option_builds(model_yaml):
    config, images = toy.load_recipe("data.source=fonts", f"model={{{model_yaml}}}").model, torch.rand(2, 3, 32, 32)
    model = build_model(config, 3, (32, 32))
    assert model(images).shape == (2, 3)
    assert config.head != "lgm" or model.head.log_likelihood(model.features(images)).shape == (2,)


def test_every_term_option_builds():
    terms = [
        "marginal: {weight: 0}",
        "conditional: {hidden: [8, 8]}",
        "triplet: {sigma_squared: [0.1, 1], margin: 0.6, divide_by_batch: true}",
        "a: {loss: mcc, temperature: 2}",
        "b: {loss: SupConLoss, temperature: 0.1}",
    ]
    recipe = dirl.load_recipe(STORED_RECIPE, [f"terms={{{', '.join(terms)}}}"])
    objective = Objective(recipe.get_method_terms(), 4, 3)
    assert set(objective.terms) == {"source", "labelled", "conditional", "triplet", "consistency", "a", "b"}


def test_dcnet_layers_take_the_recipe_keys():
    from dirl.models.dcnet import DecoupledConv2d, DecoupledLinear, decouple

    options = {"magnitude": "ball", "angular": "linear", "weighting": "none", "alpha": 1, "beta": 0.5, "k": 0.3}
    options |= {"learn": ["radius"], "project_every": 10, "weighted_gradients": False, "orthonormality": 0}
    network = nn.Sequential(
        decouple(nn.Conv2d(3, 4, 3), **options),
        DecoupledConv2d(4, 4, 3, **options),
        nn.Flatten(),
        DecoupledLinear(4, 2, **options),
    )
    assert network(torch.rand(2, 3, 5, 5)).shape == (2, 2)


def test_standalone_losses_keep_their_signatures():
    from dirl.adapt import ConditionalAlignment, MarginalAlignment, PseudoLabeller, TripletDistributionLoss

    features, logits, is_source = torch.randn(12, 4), torch.randn(12, 3), torch.arange(12) < 6
    labels = torch.cat([torch.arange(6) % 3, PseudoLabeller(3)(logits[6:], logits[:6])])
    assert TripletDistributionLoss()(features, labels).shape == ()
    for losses in (MarginalAlignment(4)(features, is_source), ConditionalAlignment(4, 3)(features, is_source, labels)):
        assert losses.encoder.shape == losses.discriminator.shape == ()


def test_custom_components_train_and_load(data):
    Path("pinned_parts.py").write_text(CUSTOM_COMPONENTS)
    components = {"backbone": "pinned_parts:small_net", "head": "pinned_parts:CosineHead"}
    overrides = {
        "model": {**components, "backbone_options": {"channels": 8}, "head_options": {"scale": 16}},
        "terms": {"entropy": {"loss": "pinned_parts:Entropy", "weight": 0.1}},
        "train.steps": 1,
    }
    result = dirl.fit(dirl.load_recipe("recipes/small_images.yaml", [*toy.FAST_OVERRIDES, *data, overrides]))
    model = dirl.load_run(result.folder, **components).model
    assert (model.head.scale, model.backbone[0].out_channels) == (16, 8)


def test_training_commands_write_their_files(cli, data):
    recipe = "recipes/small_images.yaml", *toy.FAST_OVERRIDES, *data, "train.steps=1"
    assert cli("check", *recipe, "--out", "samples.png").exit_code == 0
    assert cli("train", *recipe, "output=out", "--resume").exit_code == 0
    assert cli("compare", *recipe, "--methods", "source_only", "--seeds", 1, "--out", "both").exit_code == 0
    assert find_missing_files(".", "samples.png out/metrics.json both/comparison.csv both/comparison.png") == []


def test_run_directory_has_its_files_and_keys(run):
    assert find_missing_files(run, "recipe.yaml run.json weights.safetensors reference.safetensors report.html") == []
    assert find_missing_files(run, "labelled.csv tensorboard results/summary.json results/dirl.safetensors") == []
    metrics = read_metrics(run)
    assert metrics.keys() >= {"format", "method", "seconds", "test", "baselines", "verdict", "test_in_target", "notes"}
    assert metrics["test"].keys() >= {"accuracy", "balanced_accuracy", "count"}
    assert metrics["verdict"].keys() >= {"flags", "unchecked"}


def test_inference_commands_write_their_files_and_columns(cli, run):
    input_options = "--calibrate", "test", "--skip-bad", "--device", "cpu"
    assert cli("eval", run, "test", *input_options, "--out", "scored").exit_code == 0
    assert find_missing_files("scored", "classes.csv confusion.csv confusion.png thresholds.csv embeddings") == []
    assert read_metrics("scored").keys() >= {"test", "calibration", "shift", "novel", "predicted"}

    output_options = "--out", "p.csv", "--probabilities", "--overwrite"
    assert cli("predict", run, "test", *input_options, *output_options, "--fp32").exit_code == 0
    columns = list(toy.read_rows("p.csv")[0])
    assert columns[:4] == ["path", "label", "confidence", "novelty"]
    assert all(name.startswith("p(") for name in columns[4:7])
    assert columns[7:] == ["unknown"]

    suggest_options = "--count", 5, "--out", "s.csv", "--target", "test", "--overwrite", "--device", "cpu"
    assert cli("suggest", run, *suggest_options).exit_code == 0
    assert find_missing_files(".", "s.png s.html") == []
    assert toy.read_rows("s.csv")[0].keys() >= {"path", "label", "predicted"}

    assert cli("export", run, "--out", "m.onnx", "--calibrate", "test", "--overwrite").exit_code == 0
    session = onnxruntime.InferenceSession("m.onnx")
    metadata = {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}
    assert metadata.keys() >= {"classes", "temperature", "image_size", "fit", "resample", "value_range", "depth"}
    assert metadata.keys() >= {"region", "box_margin", "backdrop", "precision", "dirl"}
    assert metadata["fit"] == "pad"
    assert [output.name for output in session.get_outputs()] == ["probabilities", "novelty"]
    probabilities = session.run(None, {"images": np.zeros((1, *metadata["image_size"], 3), np.uint8)})[0]
    assert (probabilities.shape, probabilities.sum()) == ((1, 3), pytest.approx(1))


def test_training_calls_and_attributes(data):
    recipe = toy.load_recipe(*data, "train.steps=1", "log.report=true")
    assert dirl.check(recipe).counts["source"] == dict.fromkeys(toy.CLASSES, 20)
    result = dirl.fit(recipe, resume=True)
    assert 0 <= result.outcome.test.accuracy <= 1
    assert result.folder.is_dir()
    assert isinstance(result.verdict.flags, list)
    assert result.verdict.unchecked is not None
    assert dirl.compare([toy.load_recipe(*data, "train.steps=1")], ["source_only"], 1, "both").rows[0].accuracy >= 0
    adapted = dirl.adapt_run(result.folder, "target.npz", "new_run", ["train.steps=1", "log.report=false"])
    assert adapted.folder.samefile("new_run")


@pytest.mark.usefixtures("run")
def test_inference_calls_and_attributes():
    run = dirl.load_run("run", device="cpu", precision="fp32", overrides={"data.target_include": "*.png"})
    run = run.calibrated("test/")
    low, high = dirl.evaluate(run, "test/").scored.test.interval
    assert 0.8 < low < high
    prediction = next(iter(run.predict("test/")))
    assert (Path(prediction.path).is_file(), prediction.box, prediction.novelty > 0) == (True, None, True)
    assert prediction.unknown == (prediction.novelty > 1)
    assert prediction.confidence == prediction.probabilities[run.classes.index(prediction.label)]
    assert prediction[:4] == (prediction.path, prediction.label, prediction.confidence, prediction.box)
    (crop,) = run.predict(data=np.zeros((48, 64, 3), np.uint8), boxes=[(0, 4, 20, 20)])
    assert tuple(crop.box) == (0, 4, 20, 20)
    run.write_predictions("test/", "predictions.csv")
    assert len(toy.read_rows("predictions.csv")) == 60
    assert run.model(torch.rand(2, 3, 16, 16)).shape == (2, len(run.classes))
    assert dirl.export(run, "model.onnx").difference < 0.001

    suggestions = dirl.suggest(run, 20, "to_label.csv")
    assert (Path(suggestions.page).name, bool(suggestions.groups)) == ("to_label.html", True)
    assert (len(suggestions.spot_check), len(suggestions.from_python)) == (40, 0)
    assert dirl.load_recipe("run/recipe.yaml", suggestions.overrides).data.labelled


def test_shift_has_its_attributes_files_and_keys(run):
    gap = dirl.shift("test/", "test/", out="gap", run=dirl.load_run(run))
    assert gap.distance == pytest.approx(0, abs=0.05)
    assert gap.appearance.keys() >= {"brightness", "contrast", "saturation", "warmth", "tint", "sharpness", "noise"}
    assert gap.findings
    assert Path(gap.page).samefile("gap/shift.html")
    assert Path("gap/embeddings").is_dir()
    metrics = read_metrics("gap")
    assert metrics.keys() >= {"shift", "appearance", "class_distances", "sets", "images", "network", "notes"}


def test_render_takes_the_recipe_keys():
    Path("meshes").mkdir()
    trimesh.creation.box().export("meshes/box.stl")
    dirl.render("meshes", "renders", resting=True, views=1, size=16)
    assert len(list(Path("renders/box").glob("*.png"))) == 1
