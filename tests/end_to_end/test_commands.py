import json
import shutil
from importlib.metadata import version
from pathlib import Path

import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import dirl
import toy

TRAIN_COMMAND = "train", "recipes/small_images.yaml", *toy.FAST_OVERRIDES


def read_events(directory):
    return EventAccumulator(str(directory)).Reload()


def test_version_prints_the_installed_version(cli):
    result = cli("--version")
    assert (result.exit_code, result.stdout) == (0, f"dirl {version('dirl')}\n")
    assert "--version" in cli("--help").stdout


def test_train_prints_the_comparison_and_writes_a_complete_run_directory(cli, data):
    log_override = "log={snapshots: 2, embedded: 20}"
    result = cli(*TRAIN_COMMAND, *data, log_override, "baselines=source_only,source_target")
    assert result.exit_code == 0
    directory = Path("runs/small_images")
    metrics = json.loads((directory / "metrics.json").read_text())
    assert (metrics["format"], metrics["test"]["count"]) == (1, 30)
    scores = {"DIRL": metrics, "simulation only": metrics["baselines"]["source_only"]}
    for title, record in scores.items():
        assert any(title in line and f"{record['test']['accuracy']:.1%}" in line for line in result.stdout.splitlines())
    assert result.stdout.rstrip().endswith(f"tensorboard --logdir {directory}")

    events = read_events(directory / "tensorboard/dirl")
    losses = ["source_classification", "labelled_classification", "consistency_classification", "triplet_metric"]
    losses += [f"{term}_{side}" for term in ("marginal", "conditional") for side in ("encoder", "discriminator")]
    shifts = ["proxy_a_distance", "class_distance", "knn_accuracy", "silhouette_by_class", "silhouette_by_domain"]
    assert set(events.Tags()["scalars"]) >= {
        *(f"loss/{name}" for name in losses),
        *(f"shift/{name}" for name in shifts),
        *(f"discriminator_accuracy/{name}" for name in ("marginal", "conditional", "chance")),
        *(f"{group}/{name}" for group in ("pseudo_labels_by_class", "shift_class_distance") for name in toy.CLASSES),
    }
    assert [event.step for event in events.Scalars("shift/knn_accuracy")] == [0, 3, 6]
    views = {f"views/{name}" for name in ("source", "labelled", "unlabelled")}
    assert set(events.Tags()["images"]) == {"confusion/test", *views}


def test_without_test_data_there_is_no_score_and_shift_uses_predictions(cli, data):
    result = cli(*TRAIN_COMMAND, *data, "data.test=null", "log.snapshots=1", "baselines=source_only", "output=out")
    assert "pass labelled real images as data.test" in result.stdout
    assert "test" not in json.loads(Path("out/metrics.json").read_text())
    assert "shift_by_prediction/knn_accuracy" in read_events("out/tensorboard/dirl").Tags()["scalars"]
    rows = Path("out/tensorboard/dirl/embeddings/001_metadata.tsv").read_text().splitlines()
    assert {row.split("\t")[1] for row in rows if row.startswith("target")} == {"?"}


def test_the_stored_recipe_reproduces_the_run_and_the_directory_is_relocatable(data):
    first = toy.fit(*data, "model.head=lgm", "terms.triplet.margin=0.5")
    assert toy.have_same_weights(first, dirl.fit(dirl.load_recipe(first.folder / "recipe.yaml")))
    before = list(dirl.load_run(first.folder).predict("test.npz"))
    shutil.move(first.folder, "moved")
    shutil.rmtree(".cache")
    for name in ("source.npz", "target.npz"):
        Path(name).unlink()
    assert list(dirl.load_run("moved").predict("test.npz")) == before


def test_a_run_of_format_1_still_loads_and_predicts():
    toy.save_npz("test.npz", *toy.make_shapes(30, seed=2, real=True))
    run = dirl.load_run(Path(__file__).parents[1] / "runs/run_0_1_0")
    assert [prediction.label for prediction in run.predict("test.npz")] == toy.CLASSES * 10


def test_an_existing_run_is_never_overwritten(cli, data):
    for _ in range(2):
        cli(*TRAIN_COMMAND, *data, "train.steps=1")
    assert sorted(path.name for path in Path("runs").iterdir()) == ["small_images", "small_images-2"]
    before = {file: file.read_bytes() for file in Path("runs").rglob("*") if file.is_file()}
    result = cli(*TRAIN_COMMAND, *data, "output=runs/small_images")
    assert result.exit_code == 2
    assert "Choose another output" in result.stderr
    assert {file: file.read_bytes() for file in Path("runs").rglob("*") if file.is_file()} == before


@pytest.mark.parametrize(
    ("override", "remedy"),
    [
        ("train.stpes=5", "Did you mean 'train.steps'?"),
        ("data.target=targte.npz", "Did you mean 'target.npz'?"),
        ("data.shots=16", "Set data.shots=15"),
        ("data={shots: 0, target: null}", "method=source_only"),
        ("data.test=source.npz/x", "does not exist"),
        ("train.device=tpu", "Choose from: auto"),
        ("output=source.npz/run", "Choose another output"),
    ],
)
def test_an_invalid_override_prints_one_line_exits_with_status_2_and_writes_nothing(cli, data, override, remedy):
    result = cli(*TRAIN_COMMAND, *data, override)
    assert result.exit_code == 2
    (line,) = result.stderr.splitlines()
    assert remedy in line
    assert not Path("runs").exists()


def test_check_counts_images_draws_samples_and_lists_every_problem(cli, data):
    names = ["[bold]a", "$x^$", "ring"]
    files = toy.save_class_directories("set", *toy.make_shapes(9), classes=names)
    check = "check", "recipes/small_images.yaml", "data.source=set", "data.target=target.npz"
    result = cli(*check)
    assert result.exit_code == 0
    rows = [line.split() for line in result.stdout.splitlines()]
    assert all([name, "3", "-"] in rows for name in names)
    assert ["total", "9", "45"] in rows
    assert Image.open("runs/small_images-samples.png").width > 1000

    files[0].write_text("broken")
    result = cli(*check, "data.test=test.npz", "data.labelled=nowhere")
    assert result.exit_code == 2
    assert all(part in result.stderr for part in (files[0].name, "'across'", "'down'", "nowhere"))
    assert cli(*check, "--out", files[1]).exit_code == 2
