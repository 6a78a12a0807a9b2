"""The labelling page in a real browser."""

import shlex
from pathlib import Path

import numpy as np
from playwright.sync_api import expect

import dirl
import toy
from browser import MARKUP, PHONE, download_table, label_group, list_displayed_paths, needs_chromium, open_page
from dirl.metrics.accuracy import Score

pytestmark = needs_chromium


def make_rings(count, seed, radii, real):
    """Return images [count, 16, 16, 3] and labels. Classes 0 and 1 are rings with `radii`, and class 2 is a bar."""
    generator, (y, x) = np.random.default_rng(seed), (np.mgrid[:16, :16] + 0.5) / 16 - 0.5
    labels, images = np.arange(count) % 3, []
    for label in labels:
        dy, dx = y + generator.uniform(-0.04, 0.04), x + generator.uniform(-0.04, 0.04)
        mask = abs(dy) < 0.12 if label == 2 else abs(np.hypot(dx, dy) - radii[label]) < 0.07
        colour = generator.uniform(0.8, 1, 3) * (120 if real else 230)
        images.append(mask[..., None] * colour + 20 + generator.normal(0, 10 if real else 4, (16, 16, 3)))
    return np.stack(images).clip(0, 255).astype(np.uint8), labels


def test_labels_from_the_page_and_an_update_separate_a_look_alike_pair():
    # The camera is closer than in simulation, so the real small ring resembles the simulated large one.
    classes, real_radii = np.array(["small", "large", "bar"]), (0.3, 0.41)
    splits = {
        "source": (60, 0, (0.13, 0.35), False),
        "target": (120, 1, real_radii, True),
        "test": (60, 2, real_radii, True),
    }
    for name, arguments in splits.items():
        images, labels = make_rings(*arguments)
        np.savez(f"{name}.npz", images=images, labels=classes[labels])
    overrides = "data.shots=0", "model.width=8", "train={steps: 200, lr: 0.02}", "augment.scale=0", "method=source_only"
    parent = toy.fit(*(f"data.{name}={name}.npz" for name in splits), *overrides).folder

    with open_page(dirl.suggest(dirl.load_run(parent), 12, "to_label.csv").page) as page:
        while paths := list_displayed_paths(page):
            label_group(page, [str(classes[int(row) % 3]) for row in paths])
        rows = download_table(page)
    assert all(row["label"] == classes[int(row["path"]) % 3] for row in rows)
    child = dirl.update_run(parent, labels="to_label.csv", out="child", overrides=["log.report=true"]).folder

    before, after = ([*dirl.load_run(directory).predict("test.npz")] for directory in (parent, child))
    assert np.mean([prediction.label == "large" for prediction in before[::3]]) > 0.5
    recalls = (np.reshape([prediction.label for prediction in after], (-1, 3)) == classes).mean(axis=0)
    assert recalls.min() >= 0.9
    counts = [sum(item.label == "small" and not item.unknown for item in items[::3]) for items in (before, after)]
    with open_page(child / "report.html") as page:
        cells = page.locator("#comparison tr", has_text="small").locator(".number")
        expect(cells).to_have_text(["20", *map(str, counts), f"+{counts[1] - counts[0]}"])


def test_labels_from_the_page_correct_a_pair_of_swapped_classes(cli, data):
    # The real images are transposed, which swaps across and down. Only labels can reveal that.
    for name, count, seed in (("target", 120, 1), ("test", 45, 2)):
        images, labels = toy.make_shapes(count, seed, real=True)
        images[..., 2] //= 4
        toy.save_npz(f"{name}.npz", images.swapaxes(1, 2), labels)
    first = toy.fit(*data, "data.shots=0", "model.width=8", "train={steps: 200, lr: 0.02}")
    assert first.outcome.test.accuracy < 0.4
    assert "to_label.html" in cli("suggest", first.folder, "--count", 9, "--out", "to_label.csv").stdout

    with open_page("to_label.html") as page:
        for _ in range(9):
            label_group(page, [toy.CLASSES[int(row) % 3] for row in list_displayed_paths(page)])
        page.locator("#spot").press("Enter")
        spot_check_paths, correct_count = [], 0
        for _ in range(12):
            spot_check_paths += list_displayed_paths(page)
            correct_count += page.locator("#proposed strong").text_content() == (
                label := toy.CLASSES[int(spot_check_paths[-1]) % 3]
            )
            label_group(page, [label])
        low, high = Score(correct_count / 12, 0, 12).interval
        expect(page.locator("#accuracy")).to_contain_text(f"{correct_count} of 12 predictions are correct")
        expect(page.locator("#accuracy")).to_contain_text(f"{low:.0%} to {high:.0%}")
        download_table(page)
        arguments = shlex.split(page.locator("#saved .command").inner_text())[1:]

    result = cli(*arguments, "log.report=true")
    second = Path(arguments[arguments.index("--out") + 1])
    assert "The spot check of 12 gives" in result.stdout
    assert not {row["path"] for row in toy.read_rows(second / "labelled.csv")} & {*spot_check_paths}
    predicted = [prediction.label for prediction in dirl.load_run(second).predict("test.npz")]
    assert np.mean(np.array(predicted) == toy.CLASSES * 15) > 0.9
    next_suggestions = dirl.suggest(dirl.load_run(second), 9, "second.csv")
    assert {*spot_check_paths} <= {sample.path for sample in next_suggestions.spot_check}
    assert not {*spot_check_paths} & {sample.path for group in next_suggestions.groups for sample in group}


def test_on_a_phone_tapped_labels_survive_a_reload_and_markup_is_escaped(data):
    images, labels = toy.make_shapes(60)
    names = [*MARKUP[:2], '=é, "1"' + "W" * 90]
    np.savez("source.npz", images=images, labels=np.array(names)[labels])
    for row, file in enumerate(toy.save_class_directories("photos", *toy.make_shapes(60, seed=1, real=True))):
        file.rename(file.with_stem(f'<b>ü,"{row}'))
    run = dirl.load_run(toy.fit(*data, "data={shots: 0, test: null}", "data.target=photos").folder)
    suggestions = dirl.suggest(run, 5, "to_label.csv")
    groups = [[sample.path for sample in group] for group in suggestions.groups]
    assert len(groups[0]) > 1

    with open_page(suggestions.page, PHONE) as page:
        assert list_displayed_paths(page) == groups[0]
        page.locator("#proposed strong").evaluate("(name, longest) => name.textContent = longest", names[2])
        for selector in ("#proposed", "#photos", "#actions"):
            expect(page.locator(selector)).to_be_in_viewport(ratio=1)
        page.locator(".photo").nth(1).tap()
        page.locator("#other").tap()
        page.locator("#choices button", has_text=names[2]).tap()
        page.locator("#unknown").tap()
        page.locator("#skip").tap()
        page.reload()
        assert list_displayed_paths(page) == groups[3]
        proposed = page.locator("#proposed strong").text_content()
        page.locator("#confirm").tap()
        rows = download_table(page, lambda button: button.tap())
        for _ in range(4):
            page.locator("#back").tap()
        expect(page.locator("#proposed figcaption")).to_have_text(f"Your label{names[2]}")
        expect(page.locator("#photos [aria-pressed=true]")).to_have_attribute("title", groups[0][1])

    del groups[0][1]
    answers = zip(groups[:4], [names[2], "unknown", "", proposed], strict=True)
    expected = {path: label for group, label in answers for path in group}
    assert {row["path"]: row["label"].removeprefix("'") for row in rows} == expected
    assert not any(row["label"].startswith("=") for row in rows)
    child_directory = dirl.fit(dirl.load_recipe(run.folder / "recipe.yaml", suggestions.overrides)).folder
    trained = {row["path"]: row["label"].removeprefix("'") for row in toy.read_rows(child_directory / "labelled.csv")}
    assert trained == {path: label for path, label in expected.items() if label}
    next_suggestions = dirl.suggest(dirl.load_run(child_directory), 60, "second.csv")
    assert not {sample.path for group in next_suggestions.groups for sample in group} & {*expected}
