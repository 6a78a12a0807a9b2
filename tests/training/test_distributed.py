"""Two gloo processes under torchrun."""

import json
import os
import subprocess
import sys
from pathlib import Path

import torch

import toy

WORKER_SCRIPT = """
import gc, signal, sys
from pathlib import Path
import torch
from torch import distributed
import dirl.commands.fit  # Some of torch's modules keep the group that exists as they are imported.
from dirl.training.trainer import Trainer
import toy
from dirl.ops.distributed import SINGLE_PROCESS, Distributed

gc.disable()
distributed.init_process_group("gloo")
rank = distributed.get_rank()

def load_toy_recipe(*more):
    return dirl.load_recipe("recipes/small_images.yaml", [*sys.argv[1:], *more])

# With no augmentation and no batch norm in the backbone, two processes' steps are those of one process.
no_augmentation = {name: 0 for name, value in load_toy_recipe().augment if type(value) in (int, float)}
overrides = "model.backbone=lenet", "train.optimiser=sgd", "pseudo_labels.threshold=0"
plain = load_toy_recipe(f"augment={no_augmentation}", *overrides)
states = []
for processes in (SINGLE_PROCESS, Distributed(rank, 2)):
    trainer = toy.build_trainer(plain, distributed=processes)
    with trainer.synchronise_gradients():
        for batch in trainer.iterate_batches():
            trainer.train_step(batch)
    states.append(trainer.task.loss.state_dict())
torch.testing.assert_close(*states, atol=1e-5, rtol=1e-4)

long = "train={steps: 100, lr: 0.02, batch: {labelled: 5}}", "baselines=source_only", "log={snapshots: 1, report: true}"
uninterrupted = dirl.fit(load_toy_recipe(*long, "output=whole"))
torch.save(uninterrupted.model.state_dict(), f"rank{rank}.pt")

call = Trainer.train_step

def interrupted(self, batch):
    if self.step == 40 and rank == 1:
        signal.raise_signal(signal.SIGINT)
    return call(self, batch)

signal.signal(signal.SIGINT, signal.default_int_handler)
Trainer.train_step = interrupted
try:
    dirl.fit(load_toy_recipe(*long, "output=resumed"))
except KeyboardInterrupt as error:
    interrupt = error
    assert torch.load("resumed/checkpoint.pt")["step"] == 41
else:
    raise AssertionError("not stopped")
Trainer.train_step = call
dirl.fit(load_toy_recipe(*long, "output=resumed"), resume=True)
distributed.destroy_process_group()

# Neither `trainer` nor the traceback in `interrupt` holds the group, whose threads could abort the exit.
threads = [name.read_text() for name in Path("/proc/self/task").glob("*/comm")]
assert not any("gloo" in name for name in threads), threads
"""


def run_torchrun(*arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    local = ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    result = subprocess.run([*launcher, *local, *arguments], capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    return result


def test_two_processes_match_one_hold_the_same_weights_and_resume(data, monkeypatch):
    Path("both.py").write_text(WORKER_SCRIPT)
    monkeypatch.setenv("PYTHONPATH", str(Path(toy.__file__).parent), prepend=os.pathsep)
    run_torchrun("both.py", *toy.FAST_OVERRIDES, *data)
    torch.testing.assert_close(torch.load("rank0.pt"), torch.load("rank1.pt"), atol=0, rtol=0)
    assert toy.have_same_weights("whole", "resumed")
    assert json.loads(Path("whole/metrics.json").read_text())["test"]["accuracy"] > 0.9
    assert "labelled: 6" in Path("whole/recipe.yaml").read_text()
    assert len(list(Path("whole/tensorboard/dirl").glob("events*"))) == 1


def test_the_command_runs_under_torchrun_and_prints_once(data):
    result = run_torchrun("-m", "dirl", "train", "recipes/small_images.yaml", *toy.FAST_OVERRIDES, *data, "--resume")
    assert result.stdout.count("The model is in") == result.stderr.count("on 2 × cpu") == 1
    assert [path.name for path in Path("runs").iterdir()] == ["small_images"]
