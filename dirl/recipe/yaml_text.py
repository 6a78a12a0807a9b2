"""Parse YAML text into plain values, with limits on its size and depth."""

import re
from copy import deepcopy
from functools import lru_cache
from typing import Any

import yaml

from dirl.errors import DirlError, get_first_line

MAX_BYTES = 100_000
MAX_DEPTH = 12
STRING_TAG, *INFERRED_TAGS = (f"tag:yaml.org,2002:{name}" for name in ("str", "bool", "int", "float"))
# The keys whose values are always strings.
STRING_KEY_PATTERN = re.compile(
    r"name|output|extends|model\.weights|augment\.background_folder"
    r"|data\.(source|target|labelled|negatives|test|\w+_include|(columns|class_names|descriptions)\..*)"
)


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        # PyYAML would keep the last of two `data:` sections and silently drop the first.
        seen_keys = set()
        for key, _ in node.value:
            if str(key.value) in seen_keys:
                raise yaml.MarkedYAMLError(problem=f"'{key.value}' appears twice", problem_mark=key.start_mark)
            seen_keys.add(str(key.value))
        return super().construct_mapping(node, deep)


def _construct_decimal_int(loader: _Loader, node: yaml.ScalarNode) -> int | str:
    return int(node.value) if re.fullmatch(r"[-+]?(0|[1-9][0-9]*)", node.value) else node.value


# YAML 1.1 reads 1e-3 as a string, 010 as octal, and a directory named 2026_05 or 2026-05-01 as a number or a date.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?[0-9.]*[0-9][eE][-+]?[0-9]+$"), list("-+0123456789.")
)
_Loader.add_constructor("tag:yaml.org,2002:int", _construct_decimal_int)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)


def parse_yaml(text: str | bytes, origin: str, key: str = "") -> Any:
    """Parse `text`, which is a recipe or the value of `key`. `origin` names the file or override in messages."""
    return deepcopy(_parse_once(text, origin, key))


@lru_cache(maxsize=64)  # A run reads its own recipe many times, and PyYAML is slow.
def _parse_once(text: str | bytes, origin: str, key: str) -> Any:
    if len(text) > MAX_BYTES:
        raise DirlError(f"{origin} is over the limit of {MAX_BYTES:,} bytes. Is it a recipe?")
    try:
        _check_structure(text, origin)
        if (root := yaml.compose(text, _Loader)) is None:
            return None
        _preserve_strings(root, key)
        return _Loader("").construct_document(root)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise DirlError(
            f"{origin}{line}: {error.problem}. Indent with spaces, write each key once, "
            "and put text with special characters in 'single quotes'."
        ) from None
    except (yaml.YAMLError, ValueError) as error:
        raise DirlError(f"{origin} is not YAML text ({get_first_line(error)}). Save it as UTF-8.") from None


def _preserve_strings(node: yaml.Node, key: str) -> None:
    """Tag names and paths as strings: YAML would parse the class `no` as false, and the directory `1.10` as 1.1."""
    if isinstance(node, yaml.MappingNode):
        for name, value in node.value:
            if isinstance(name, yaml.ScalarNode) and name.value != "<<":
                name.tag = STRING_TAG
            _preserve_strings(value, f"{key}.{name.value}".removeprefix("."))
    elif isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _preserve_strings(item, key)
    elif node.tag in INFERRED_TAGS and (STRING_KEY_PATTERN.fullmatch(key) or re.search("[_:]", node.value)):
        node.tag = STRING_TAG


def _check_structure(text: str | bytes, origin: str) -> None:
    depth = 0
    for event in yaml.parse(text, _Loader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise DirlError(f"{origin} nests deeper than the limit of {MAX_DEPTH} levels. Flatten it.")
        # A few lines of aliases can expand to gigabytes.
        if isinstance(event, yaml.AliasEvent):
            raise DirlError(f"{origin} uses the YAML alias *{event.anchor}. Write the value out, or quote it.")
