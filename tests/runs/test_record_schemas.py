"""The JSON files of a run omit every value that is None, so no such field may be required."""

import pytest

from dirl.detection.run_files import DetectionMetrics
from dirl.runs.directory import Metrics


@pytest.mark.parametrize("record", [Metrics, DetectionMetrics])
def test_every_nullable_field_has_a_default(record):
    schema = record.model_json_schema()
    nullable_required_fields = [
        f"{definition['title']}.{name}"
        for definition in (schema, *schema["$defs"].values())
        for name in definition.get("required", ())
        if {"type": "null"} in definition["properties"][name].get("anyOf", ())
    ]
    assert nullable_required_fields == []
