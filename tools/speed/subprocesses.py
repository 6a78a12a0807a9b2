"""Measure the time and peak memory of a fresh Python process. Linux only."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

REPOSITORY_ROOT = Path(__file__).resolve().parents[2]

Measurements = dict[str, Any]


class ProcessResult(NamedTuple):
    seconds: float
    peak_gb: float
    stdout: str


def run_module(directory: Path, module: str, *arguments: object, expected_status: int = 0) -> ProcessResult:
    """Run `python -m module` in `directory`, which also holds its dirl cache."""
    python_path = os.pathsep.join(filter(None, (str(REPOSITORY_ROOT), os.environ.get("PYTHONPATH"))))
    environment = os.environ | {"DIRL_CACHE": str(directory / "cache"), "PYTHONPATH": python_path}
    command = [sys.executable, "-m", module, *map(str, arguments)]
    start_time = time.monotonic()
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        process = subprocess.Popen(command, cwd=directory, env=environment, stdout=stdout, stderr=stderr)
        _, wait_status, usage = os.wait4(process.pid, 0)
        seconds = time.monotonic() - start_time
        for stream in (stdout, stderr):
            stream.seek(0)
        if os.waitstatus_to_exitcode(wait_status) != expected_status:
            raise SystemExit(stderr.read())
        print(f"{seconds:.1f} s ({usage.ru_utime + usage.ru_stime:.1f} of CPU):", *command[2:5], file=sys.stderr)
        return ProcessResult(seconds, usage.ru_maxrss / 1e6, stdout.read())


def run_dirl(directory: Path, *arguments: object, expected_status: int = 0) -> ProcessResult:
    return run_module(directory, "dirl", *arguments, expected_status=expected_status)


def run_tool(directory: Path, name: str, *arguments: object) -> ProcessResult:
    """Run the module `name` of this package."""
    return run_module(directory, f"tools.speed.{name}", *arguments)


def collect_measurements(directory: Path, name: str, *arguments: object) -> Measurements:
    """Run the module `name` of this package, and return the JSON object on its last line of output."""
    return json.loads(run_tool(directory, name, *arguments).stdout.splitlines()[-1])
