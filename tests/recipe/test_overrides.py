from pathlib import Path

import numpy as np
import pytest

from dirl import DirlError, load_recipe
from dirl.recipe.overrides import merge_settings, parse_override, parse_overrides


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("train.batch.source = 8", {"train": {"batch": {"source": 8}}}),
        ("train={lr: 1e-3}", {"train": {"lr": 0.001}}),
        ("output=a #1", {"output": "a #1"}),
        ("output=", {"output": None}),
        ("data.target_include=null", {"data": {"target_include": None}}),
        ("data.source=[a, no]", {"data": {"source": ["a", "no"]}}),
    ],
)
def test_parse_override_returns_a_nested_dict(text, expected):
    assert parse_override(text) == expected


@pytest.mark.parametrize("text", ["train.steps", "=1"])
def test_parse_override_requires_a_key_and_a_separator(text):
    with pytest.raises(DirlError, match="is not an override"):
        parse_override(text)


@pytest.mark.parametrize(
    "overrides",
    [
        "data={target: photos, shots: 2}",
        {"data.target": Path("photos"), "data": {"shots": np.int64(2)}},
        ["data.shots=1", {}, {"data.shots": 2}, "data.target=photos"],
    ],
    ids=["string", "mapping", "iterable"],
)
def test_parse_overrides_merges_in_order_and_leaves_paths_relative(overrides):
    assert parse_overrides(overrides) == {"data": {"target": "photos", "shots": 2}}


def test_a_class_name_in_a_mapping_may_contain_a_dot():
    settings = {"data": {"class_prior": {"M2.5": 1}}}
    assert parse_overrides(settings) == settings


def test_merge_settings_does_not_modify_its_arguments():
    settings, changes = {"a": {"b": 1, "c": 2}}, {"a": {"b": 3}}
    assert merge_settings(settings, changes) == {"a": {"b": 3, "c": 2}}
    assert (settings, changes) == ({"a": {"b": 1, "c": 2}}, {"a": {"b": 3}})


def test_an_empty_mapping_clears_a_section_before_later_overrides_apply():
    Path("recipe.yaml").write_text("data: {source: fonts}\nterms: {mcc: {}}")
    assert list(load_recipe("recipe.yaml", ["terms={}", "terms.mme.weight=1"]).terms) == ["mme"]
