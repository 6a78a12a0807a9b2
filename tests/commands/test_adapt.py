import shutil
from pathlib import Path

import numpy as np
import pytest
from torch import nn

import dirl
import toy
from dirl.errors import DirlError
from patterns import PatternDataset, fit_frozen

FORMAT_1_RUN = Path(__file__).parents[1] / "runs" / "run_0_1_0"


def compute_accuracy(run_directory, images, labels):
    predictions = dirl.load_run(run_directory, backbone=nn.Flatten()).predict(images)
    return np.mean([prediction.label == label for prediction, label in zip(predictions, labels, strict=True)])


def test_a_frozen_run_and_its_child_adapt_from_their_directories_alone():
    dataset = PatternDataset()
    first = fit_frozen(source=dataset.sample_renders(), target=dataset.sample_photos()[0], test=None)
    new_target, test = dataset.sample_photos(camera=1)[0], dataset.sample_photos(seed=2, camera=1)
    second = dirl.adapt_run(first.folder, new_target, "second", backbone=nn.Flatten())
    before, after = (compute_accuracy(result.folder, *test) for result in (first, second))
    assert after > max(0.95, before + 0.15)

    shutil.rmtree(first.folder)
    two_class_images = test[0][np.isin(test[1], ["c", "d"])]
    third = dirl.adapt_run("second", two_class_images, overrides={"log.report": True}, backbone=nn.Flatten())
    assert compute_accuracy(third.folder, *test) > 0.95


def test_the_adapt_command_improves_a_small_image_run_and_leaves_the_parent_unchanged(cli, data):
    first = toy.fit(*data, "data={shots: 0, class_prior: uniform}", "train={steps: 100, lr: 0.02}", "model.width=8")
    files = {file: file.read_bytes() for file in first.folder.rglob("*") if file.is_file()}
    for name in ("source.npz", "target.npz"):
        Path(name).unlink()
    for name, seed in (("new.npz", 3), ("new_test.npz", 4)):
        toy.save_npz(name, *toy.make_striped_shapes(300, seed))
    result = cli("adapt", first.folder, "new.npz", "data.test=new_test.npz", "train.steps=200", "--out", "second")
    assert result.exit_code == 0, result.output
    assert "Reset data.class_prior, which described" in result.stderr
    before, after = (
        dirl.evaluate(dirl.load_run(directory), "new_test.npz", f"eval{index}")
        for index, directory in enumerate((first.folder, "second"))
    )
    assert after.scored.test.accuracy > max(0.9, before.scored.test.accuracy + 0.1)
    assert files == {file: file.read_bytes() for file in first.folder.rglob("*") if file.is_file()}


def test_import_paths_in_the_stored_recipe_are_not_imported(data):
    recipe = toy.fit(*data).folder / "recipe.yaml"
    recipe.write_text(recipe.read_text().replace("head: linear", "head: somewhere:head"))
    with pytest.raises(DirlError, match=r"Add model.head=somewhere:head"):
        dirl.adapt_run(recipe.parent, "target.npz")


def test_a_run_without_stored_source_images_is_rejected(data):
    with pytest.raises(DirlError, match="Train it again"):
        dirl.adapt_run(FORMAT_1_RUN, "target.npz")
