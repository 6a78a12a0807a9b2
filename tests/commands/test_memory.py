"""In-memory images give the same results as files."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from playwright.sync_api import expect
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset
from torchvision.datasets import ImageFolder

import browser
import dirl
import toy

IMAGES, LABELS = toy.make_shapes(6, seed=7, side=40, real=True)
IMAGES = IMAGES[:, 3:33]
TENSOR = torch.from_numpy(IMAGES).permute(0, 3, 1, 2)


def extract_values(predictions):
    return [
        (prediction.label, prediction.box, prediction.novelty, prediction.probabilities) for prediction in predictions
    ]


def save_images(images, **options):
    Path("photos").mkdir(exist_ok=True)
    for row, image in enumerate(images):
        (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(f"photos/{row}.png", **options)
    return sorted(Path("photos").iterdir())


def test_every_batch_type_gives_the_predictions_of_files(run):
    run, files = dirl.load_run(run), save_images(IMAGES)
    forms = {
        "paths": files,
        "names": tuple(map(str, files)),
        "array": IMAGES,
        "channels first": IMAGES.transpose(0, 3, 1, 2),
        "reversed view": IMAGES[..., ::-1].copy()[..., ::-1],
        "tensor": TENSOR,
        "floats": TENSOR / 255,
        "half floats": (TENSOR / 255).half(),
        "floats to 255": IMAGES.astype(float),
        "integers": IMAGES.astype(int),
        "arrays": list(IMAGES),
        "tensors": list(TENSOR),
        "PIL images": [*map(Image.open, files)],
        "mixed": [files[0], IMAGES[1], TENSOR[2], Image.fromarray(IMAGES[3]), str(files[4]), TENSOR[5:]],
        "data set": TensorDataset(TENSOR, torch.from_numpy(LABELS)),
        "dicts": [{"image": image} for image in IMAGES],
    }
    expected = extract_values(run.predict("photos"))
    assert [name for name, form in forms.items() if extract_values(run.predict(form)) != expected] == []
    dark = np.stack([IMAGES[0] // 60, IMAGES[0] * 0])
    assert extract_values(run.predict(dark / 255)) == extract_values(run.predict(dark))
    assert [prediction.path for prediction in run.predict(IMAGES)] == list("012345")
    assert [prediction.path for prediction in run.predict(files[::-1])] == [str(file.resolve()) for file in files[::-1]]
    for pair in (tuple(IMAGES[:2]), list(TENSOR[:2]), files[:2], tuple(files[:2])):
        assert [prediction.label for prediction in run.predict(pair)] == [values[0] for values in expected[:2]]
    assert [*run.predict([]), *run.predict(IMAGES[:0])] == []


@pytest.mark.parametrize("mode", ["RGB", "L", "RGBA", "P", "1"])
def test_a_single_image_gives_the_prediction_of_its_file(run, mode):
    run, image = dirl.load_run(run), Image.fromarray(IMAGES[0]).convert(mode)
    if mode == "RGBA":
        image.putalpha(Image.fromarray(IMAGES[1, ..., 0] * 2))
    (expected,) = extract_values(run.predict(save_images([image])[0]))
    pixels = np.array(image)
    arrays = [pixels, torch.from_numpy(np.atleast_3d(pixels)).permute(2, 0, 1)] * (mode != "P")
    for form in (image, *arrays):
        assert extract_values(run.predict(form)) == [expected]


def test_exif_orientation_is_applied_without_modifying_the_pil_image(run):
    (exif := Image.Exif())[0x0112] = 6
    run, (file,) = dirl.load_run(run), save_images(IMAGES[:1], exif=exif)
    image = Image.open(file)
    for form in (image, ImageOps.exif_transpose(image)):
        assert extract_values(run.predict(form)) == extract_values(run.predict(file))
    assert (image.size, image.getexif()[0x0112]) == ((40, 30), 6)


def test_boxes_give_the_predictions_of_the_equivalent_table(run):
    run, frame = dirl.load_run(run), np.hstack(list(IMAGES))
    boxes, (file,) = [(40 * index + 2, 1, 36, 28) for index in range(6)], save_images([frame])
    Path("boxes.csv").write_text("path,x,y,w,h\n" + "".join(f"{file},{x},{y},{w},{h}\n" for x, y, w, h in boxes))
    expected = extract_values(run.predict("boxes.csv"))
    for data, data_boxes in [(frame, boxes), (file, np.array(boxes)), ([frame], [torch.tensor(boxes)])]:
        assert extract_values(run.predict(data, boxes=data_boxes)) == expected
    predictions = list(run.predict([frame] * 3, boxes=[boxes[:2], [], None]))
    assert [(prediction.path, prediction.box) for prediction in predictions] == [
        ("0", boxes[0]),
        ("0", boxes[1]),
        ("2", None),
    ]
    assert [prediction.box for prediction in run.predict(frame, boxes=boxes[0])] == boxes[:1]
    assert list(run.predict(frame, boxes=np.empty((0, 4)))) == []


def test_invalid_or_ambiguous_input_raises_a_specific_error(run):
    run = dirl.load_run(run)
    invalid_inputs = [
        (None, None, "is None.*NumPy array"),
        (7, None, "int"),
        ([IMAGES[0], None], None, "item 1 is None"),
        (IMAGES[:3, ..., 0], None, "one colour image or 3 grey"),
        (np.zeros((2, 3, 20, 3), np.uint8), None, "first or last"),
        (np.zeros((2, 20, 20, 5), np.uint8), None, "H×W×3"),
        (np.zeros((0, 20, 3), np.uint8), None, "H×W×3"),
        (np.zeros(20, np.uint8), None, "H×W×3"),
        (IMAGES[None], None, "N×H×W×3"),
        (IMAGES[0].tolist(), None, "list"),
        ((TENSOR / 255 - 0.45) / 0.225, None, "normalis"),
        (b"\x89PNG", None, "Image.open"),
        (DataLoader(TensorDataset(TENSOR)), None, "loader.dataset"),
        (iter(IMAGES), None, r"list\(\.\.\.\)"),
        (["test", "absent.png"], None, "absent.png does not exist"),
        (IMAGES, [(0, 0, 9, 9)], "each of 6 images"),
        (IMAGES[0], [(0, 0, 9, 9, 0.9)], "four numbers"),
        (IMAGES[0], [(0.1, 0.1, 0.5, 0.5)], "fractions"),
        (IMAGES[0], [(500, 0, 9, 9)], "outside the image"),
    ]
    for data, boxes, message in invalid_inputs:
        with pytest.raises(dirl.DirlError, match=message):
            list(run.predict(data, boxes=boxes))
    with pytest.raises(dirl.DirlError, match="boxes="):
        run.predict(IMAGES[0], [(0, 0, 9, 9)])


def test_labelled_arrays_can_be_evaluated_and_used_for_calibration(run):
    run, (images, labels) = dirl.load_run(run), toy.make_shapes(30, seed=8, real=True)
    assert dirl.evaluate(run, (images, labels, toy.SPECIAL_NAMES)).scored.test.accuracy == 1
    assert run.calibrated((images, [toy.SPECIAL_NAMES[label] for label in labels])).temperature != 1


def fit_on_data(**data):
    return dirl.fit(toy.load_recipe({"data": data}))


def test_arrays_and_datasets_train_the_same_weights_as_files():
    (images, labels), (real_images, _) = toy.make_shapes(30), toy.make_shapes(21, seed=1, real=True)
    images, labels = images[order := labels.argsort(kind="stable")], labels[order]
    files, names = toy.save_class_directories("source", images, labels), [toy.CLASSES[label] for label in labels]
    np.savez("target.npz", images=real_images)
    expected, dataset = fit_on_data(source="source", target="target.npz"), ImageFolder("source")
    forms = [
        ((images, names), real_images),
        ((torch.from_numpy(images).permute(0, 3, 1, 2), torch.from_numpy(labels), toy.CLASSES), list(real_images)),
        (dataset, TensorDataset(torch.from_numpy(real_images))),
        (
            ConcatDataset([Subset(dataset, range(9)), Subset(dataset, range(9, 30))]),
            [*map(Image.fromarray, real_images)],
        ),
        ((files, names), {"images": real_images}),
    ]
    for source, target in forms:
        result = fit_on_data(source=source, target=target)
        assert result.classes == toy.CLASSES
        assert toy.have_same_weights(result, expected)
    # Different images under the same entry name must not hit the cache.
    assert not toy.have_same_weights(fit_on_data(source=(images, names), target=255 - real_images), expected)


def test_a_comparison_does_not_reuse_runs_of_different_arrays():
    def run_comparison(seed):
        data = {"source": toy.make_shapes(30, seed), "target": toy.make_shapes(21, 5)[0], "test": toy.make_shapes(9, 6)}
        return dirl.compare([toy.load_recipe({"data": data})], seeds=1)

    assert run_comparison(0).rows == run_comparison(0).rows
    with pytest.raises(dirl.DirlError, match="images"):
        run_comparison(1)


def test_an_in_memory_run_loads_and_reports_that_its_images_are_not_stored(cli):
    images, labels = toy.make_shapes(30)
    directory = fit_on_data(source=(images, labels), target=images[::-1], labelled=(images[:6], labels[:6])).folder
    assert {prediction.label for prediction in dirl.load_run(directory).predict(images)} <= set("012")
    assert "in Python" in cli("train", directory / "recipe.yaml").stderr
    with pytest.raises(dirl.DirlError, match=r"data.source: .*\(29,\) for 30 images"):
        fit_on_data(source=(images, labels[1:]), target=images)


@browser.needs_chromium
def test_a_notebook_shows_the_report_and_keeps_its_own_styles(run):
    Path("notebook.html").write_text(f"<meta charset=utf-8><p>A cell</p>{dirl.load_run(run)._repr_html_()}", "utf-8")
    with browser.open_page("notebook.html") as page:
        expect(page.frame_locator("iframe").locator("body")).to_contain_text(toy.SPECIAL_NAMES[1])
        assert page.evaluate("document.styleSheets.length") == 0


def test_loading_a_run_and_predicting_do_not_configure_malloc(run):
    """An audit hook records each ctypes symbol lookup. The explicit call at the end is the positive control."""
    code = f"""
import sys
calls = []
sys.addaudithook(lambda event, arguments: event == "ctypes.dlsym" and calls.append(arguments[1]))
import dirl, dirl.ops.allocator, platform
list(dirl.load_run({str(run)!r}).predict("test"))
assert "mallopt" not in calls
dirl.ops.allocator.retain_freed_memory()
assert ("mallopt" in calls) == (platform.libc_ver()[0] == "glibc")
"""
    subprocess.run([sys.executable, "-c", code], check=True)
