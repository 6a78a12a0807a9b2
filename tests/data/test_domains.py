from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import toy
from dirl import DirlError
from dirl.data.domains import load_domains
from dirl.data.samples import Sample


def test_classes_are_matched_by_name_and_sorted_naturally():
    images, _ = toy.make_shapes(6)
    toy.save_class_directories("source", images, [0, 1, 2] * 2, classes=["10", "2", "1"])
    np.savez("test.npz", images=255 - images[:2], labels=[10, 2])
    domains = toy.load_valid_domains("data.source=source", "data.test=test.npz")
    assert domains.classes == ["1", "2", "10"]
    assert domains.test.labels.tolist() == [2, 1]


def test_shots_are_balanced_and_seeded_and_target_labels_are_removed(data):
    first, repeated, other = (toy.load_valid_domains(*data, f"train.seed={seed}") for seed in (0, 0, 1))
    assert np.bincount(first.labelled.labels).tolist() == [2, 2, 2]
    assert first.labelled.labels.tolist() == [int(sample.path) % 3 for sample in first.labelled.samples]
    assert [sample.path for sample in first.labelled.samples] == [sample.path for sample in repeated.labelled.samples]
    assert [sample.path for sample in first.labelled.samples] != [sample.path for sample in other.labelled.samples]
    assert {sample.label for sample in first.target.samples} == {None}


def test_partially_filled_table_labels_array_rows(data):
    Path("few.csv").write_text("path,label\n7,down\n3,\n2,ring\n")
    domains = toy.load_valid_domains(*data, "data.shots=0", "data.labelled=few.csv")
    assert domains.labelled.labels.tolist() == [2, 1]
    assert np.array_equal(domains.labelled.images.read(), domains.target.images.read()[[2, 7]])


def test_all_problems_are_reported_together(data):
    images, labels = toy.make_shapes(9, seed=5)
    files = toy.save_class_directories("photos", images, labels, ".jpg")
    files[0].write_bytes(files[0].read_bytes()[:-40])
    files[1].write_bytes(b"")
    toy.save_class_directories("test", images, labels, classes=["across", "down", "rign"])
    overrides = "data.source=source.npz", "data.target=photos"
    problems = "\n".join(
        toy.load_unchecked_domains(*overrides, "data.test=test", "data.labelled=nowhere.csv").findings.problems
    )
    for fragment in (
        files[0],
        files[1],
        "nowhere.csv does not exist",
        "'rign'",
        "Did you mean 'ring'",
        "skip_bad=true",
    ):
        assert str(fragment) in problems
    skipped = toy.load_valid_domains(*overrides, "data.skip_bad=true")
    assert len(skipped.target) == 7
    assert sum(note.startswith("Skipped") for note in skipped.findings.notes) == 2


def test_target_as_test_set_is_noted_and_excludes_shots(data):
    domains = toy.load_valid_domains(*data, "data.test=target.npz")
    assert len(domains.test) == domains.test_in_target_count == 45 - 6
    assert not {sample.path for sample in domains.test.samples} & {sample.path for sample in domains.labelled.samples}
    assert any("adapted to" in note for note in domains.findings.notes)


def test_near_duplicate_of_labelled_image_in_test_set_is_reported(data):
    images, labels = toy.make_shapes(12, seed=3, side=64, real=True)
    toy.save_class_directories("few", images[:3], labels[:3])
    toy.save_class_directories("test", images[3:], labels[3:])
    overrides = *data, "data.shots=0", "data.labelled=few", "data.test=test", "data.image_size=32"
    assert not toy.load_valid_domains(*overrides).findings.notes
    Image.fromarray(images[0] + 9).save("test/across/copy.jpg", quality=85)
    (note,) = toy.load_valid_domains(*overrides).findings.notes
    assert "1 test images are nearly the same" in note
    assert "copy.jpg" in note


def test_large_downscale_and_empty_class_directory_are_noted():
    toy.save_class_directories("big", *toy.make_shapes(3, side=128))
    Path("big/square").mkdir()
    notes = "\n".join(toy.load_valid_domains("data.source=big").findings.notes)
    assert "scaled down 8 times" in notes
    assert "square" in notes


@pytest.mark.parametrize(
    ("labels", "message"), [(None, "no labels to draw"), (np.arange(9) % 3, "has 3 images of class 'across'")]
)
def test_too_few_target_labels_for_shots_is_a_problem(data, labels, message):
    np.savez(
        "t.npz", images=toy.make_shapes(9)[0], **{} if labels is None else {"labels": labels, "classes": toy.CLASSES}
    )
    (problem,) = toy.load_unchecked_domains(*data, "data.target=t.npz", "data.shots=4").findings.problems
    assert message in problem


def test_missing_values_are_not_classes_and_spelling_variants_are_rejected(data):
    Path("few.csv").write_text("path,label\n7,down\n3,NaN\n2,#N/A\n")
    assert len(toy.load_valid_domains(*data, "data.shots=0", "data.labelled=few.csv").labelled) == 1
    for names, is_rejected in ((["Bolt", "bolt"], True), (["1", "１"], True), (["a", "A"], False)):
        np.savez("a.npz", images=toy.make_shapes(2)[0], labels=names)
        assert bool(toy.load_unchecked_domains("data.source=a.npz").findings.problems) == is_rejected


@pytest.mark.parametrize("prior", ["[6, 0, 2]", "{ring: 0.25, across: 0.75, down: 0}"])
def test_class_prior_is_matched_by_name_or_class_order(data, prior):
    assert toy.load_valid_domains(*data, f"data.class_prior={prior}").class_prior == [0.75, 0, 0.25]


@pytest.mark.parametrize(
    ("prior", "message"),
    [
        ("[1, 2]", "one for each of: across, down, ring"),
        ("{across: 1, down: 1, rign: 1}", "Did you mean 'ring'"),
        ("{across: 1, down: 1}", "lacks ring"),
        *(
            (prior, "count or fraction")
            for prior in ("[0, 0, 0]", "[1, -1, 1]", "even", "{ring: 5%}", "[1, .nan, 1]", "3")
        ),
    ],
)
def test_invalid_class_prior_is_rejected(data, prior, message):
    with pytest.raises(DirlError, match=message):
        toy.load_valid_domains(*data, f"data.class_prior={prior}")


def load_with_renders(renders, entries, *overrides):
    recipe = toy.load_recipe("data.source=unused", *overrides)
    config = recipe.data.model_copy(update={"source": [str(Path(entry).resolve()) for entry in entries]})
    return load_domains(recipe.model_copy(update={"data": config}), rendered_samples=renders)


@pytest.mark.parametrize("entries", [[], ["source.npz"]])
@pytest.mark.parametrize("class_names", ["{}", "{ring: null, down: vertical}"])
def test_rendered_samples_load_like_a_table_of_them_before_other_entries(data, entries, class_names):
    files = toy.save_class_directories(Path("renders").resolve(), *toy.make_shapes(9, seed=4))
    renders = [Sample(str(file), file.parent.name) for file in reversed(files)]
    Path("renders.csv").write_text("path,label\n" + "".join(f"{sample.source},{sample.label}\n" for sample in renders))
    override = f"data.class_names={class_names}"
    expected = load_with_renders([], ["renders.csv", *entries], override)
    actual = load_with_renders(renders, entries, override)
    assert not actual.findings.problems
    assert [sample.path for sample in actual.source.samples] == [sample.path for sample in expected.source.samples]
    assert actual.compute_fingerprint() == expected.compute_fingerprint()


def test_rendered_samples_of_identical_meshes_or_of_dropped_classes_are_a_problem():
    files = toy.save_class_directories("renders", *toy.make_shapes(3))
    renders = [Sample(str(file), file.parent.name) for file in files]
    (problem,) = load_with_renders([*renders, renders[0]._replace(label="copy")], []).findings.problems
    assert "identical meshes: 'across' and 'copy'" in problem
    (problem,) = load_with_renders(renders[:1], [], "data.class_names.across=null").findings.problems
    assert "leaves out every mesh" in problem
