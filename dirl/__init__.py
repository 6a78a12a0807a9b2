"""Sim-to-real image classification and object detection, with few or no real labels."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dirl.commands.adapt import adapt_run
    from dirl.commands.check import check
    from dirl.commands.compare import compare
    from dirl.commands.evaluate import evaluate
    from dirl.commands.export import export
    from dirl.commands.fit import fit
    from dirl.commands.load import load_run
    from dirl.commands.render import render
    from dirl.commands.shift import shift
    from dirl.commands.suggest import suggest
    from dirl.commands.update import update_run
    from dirl.errors import DirlError
    from dirl.recipe.load import load_recipe
    from dirl.recipe.schema import Recipe

# OpenMP's idle threads spin by default, which starves the others on a busy machine. It reads this when torch loads.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

__all__ = [
    "DirlError",
    "Recipe",
    "adapt_run",
    "check",
    "compare",
    "evaluate",
    "export",
    "fit",
    "load_recipe",
    "load_run",
    "render",
    "shift",
    "suggest",
    "update_run",
]

# Imported on first use, so that `dirl --help` and recipe errors do not wait for torch to load.
_EXPORT_MODULES = {
    "DirlError": "dirl.errors",
    "Recipe": "dirl.recipe.schema",
    "adapt_run": "dirl.commands.adapt",
    "check": "dirl.commands.check",
    "compare": "dirl.commands.compare",
    "evaluate": "dirl.commands.evaluate",
    "export": "dirl.commands.export",
    "fit": "dirl.commands.fit",
    "load_recipe": "dirl.recipe.load",
    "load_run": "dirl.commands.load",
    "render": "dirl.commands.render",
    "shift": "dirl.commands.shift",
    "suggest": "dirl.commands.suggest",
    "update_run": "dirl.commands.update",
}


def __getattr__(name: str) -> Any:
    if name not in _EXPORT_MODULES:
        raise AttributeError(f"module 'dirl' has no attribute {name!r}")
    return getattr(import_module(_EXPORT_MODULES[name]), name)
