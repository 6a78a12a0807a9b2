"""The manual's examples run, its links resolve, and it lists every recipe key."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from pydantic import BaseModel

import dirl
import toy
from dirl.recipe.schema import Recipe

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def read_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text("utf-8"), re.DOTALL)


def read_anchors(page):
    """Return the anchors that GitHub generates for the headings of `page`."""
    headings = re.findall(r"^#+ (.+)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def iterate_keys(schema):
    for name, field in schema.model_fields.items():
        yield name
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from iterate_keys(field.annotation)


def test_custom_component_examples_train_and_load(data):
    Path("my_parts.py").write_text("\n".join(read_code_blocks("extending.md", "python")), "utf-8")
    Path("mine.yaml").write_text(read_code_blocks("extending.md", "yaml")[0], "utf-8")
    recipe = dirl.load_recipe("mine.yaml", [*toy.FAST_OVERRIDES, *data, "train={steps: 80, lr: 0.02}"])
    result = dirl.fit(recipe)
    assert result.outcome.test.accuracy > 0.8
    run = dirl.load_run(result.folder, backbone="my_parts:small_net", head="my_parts:CosineHead")
    assert (run.model.head.scale, run.model.backbone[0].out_channels) == (16, 8)

    short_recipe = dirl.load_recipe("mine.yaml", [*toy.FAST_OVERRIDES, *data])
    other_terms = {name: term for name, term in short_recipe.terms.items() if name != "entropy"}
    recipe_without_term = short_recipe.model_copy(update={"terms": other_terms})
    assert not toy.have_same_weights(dirl.fit(short_recipe), dirl.fit(recipe_without_term))


def test_new_term_and_format_each_need_one_file_and_one_line():
    package = shutil.copytree(ROOT / "dirl", Path("dirl"))
    for file, marker in (("adapt/entropy.py", "class Entropy"), ("data/formats/inventory.py", ".toml")):
        (code,) = (block for block in read_code_blocks("extending.md", "python") if marker in block)
        (package / file).write_text(code, "utf-8")
    diffs = read_code_blocks("extending.md", "diff")
    for file, diff in zip(("recipe/methods.py", "recipe/data.py"), diffs, strict=True):
        context_line, added_line = (line[1:] for line in diff.splitlines(keepends=True))
        code = (package / file).read_text("utf-8")
        (package / file).write_text(code.replace(context_line, context_line + added_line), "utf-8")

    files = toy.save_class_directories("set", *toy.make_shapes(9), classes="aaa")
    parts = zip(files, toy.CLASSES * 3, strict=True)
    entries = (f'[[part]]\nphoto = "a/{file.name}"\nkind = "{label}"\n' for file, label in parts)
    Path("set/parts.toml").write_text("".join(entries))
    Path("mine.yaml").write_text("{data: {source: set, target: set}, terms: {entropy: {}}, output: out}")
    subprocess.run([sys.executable, "-m", "dirl", "train", "mine.yaml", *toy.FAST_OVERRIDES], check=True)
    run = dirl.load_run("out")
    assert (run.classes, run.recipe.terms["entropy"].weight) == (toy.CLASSES, 0.1)
    assert "loss/entropy_entropy" in toy.read_curves("out/tensorboard/dirl")


def test_runs_page_example_runs(capsys):
    fast_overrides = '"train.steps=2", "baselines=[]", "log={snapshots: 0, report: false}"'
    exec(read_code_blocks("runs.md", "python")[0].replace('"train.seed=1"', fast_overrides), {})
    assert len(capsys.readouterr().out.splitlines()) == 2 + 597


@pytest.mark.parametrize("page", ["recipes.md", "method.md"])
def test_yaml_examples_train(data, page):
    Path("mine.yaml").write_text(read_code_blocks(page, "yaml")[0], "utf-8")
    result = dirl.fit(dirl.load_recipe("mine.yaml", [*toy.FAST_OVERRIDES, *data]))
    assert not toy.have_same_weights(result, toy.fit(*data))


def test_every_recipe_key_is_documented():
    text = "".join(page.read_text("utf-8") for page in PAGES)
    assert [key for key in iterate_keys(Recipe) if not re.search(rf"[`.]{key}[`.]", text)] == []


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_and_anchors_resolve(page):
    broken_links = []
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        linked_file = page.parent / path if path else page
        if not linked_file.exists() or (anchor and anchor not in read_anchors(linked_file)):
            broken_links.append((path, anchor))
    assert broken_links == []


def test_python_page_examples_run(run, capsys):
    namespace = {}
    code = "\n".join(read_code_blocks("python.md", "python"))
    code = code.replace('"steps": 500', '"steps": 2').replace('"new_run")', '"new_run", ["train.steps=2"])')
    exec(code, namespace)
    assert dirl.load_run("new_run").recipe.train.steps == 2
    assert len(capsys.readouterr().out.splitlines()) == 1 + 60 + 1
    assert "<iframe" in namespace["result"]._repr_html_()
    assert (len(toy.read_rows("predictions.csv")), len(toy.read_rows("to_label.csv"))) == (60, 20)
    assert Path("model.onnx").stat().st_size > 10_000


def test_labelling_and_shift_examples_run(run, capsys):
    for page in ("labelling.md", "shift.md"):
        exec(read_code_blocks(page, "python")[0], {})
    labelling_output, shift_output = capsys.readouterr().out.splitlines()
    assert labelling_output == "to_label.html 20 40"
    assert "may be chance" in shift_output
