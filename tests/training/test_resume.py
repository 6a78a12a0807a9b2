"""A run that is stopped, anywhere and by anything, continues to the same result."""

import errno
import json
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from filelock import FileLock

import dirl
import toy
from dirl import DirlError
from dirl.storage import files
from dirl.training import checkpoint
from dirl.training.trainer import Trainer

TRAIN = "train", "recipes/small_images.yaml", *toy.FAST_OVERRIDES
SAVE_EVERY_STEP = "train.checkpoint_seconds=0"
LOG_OVERRIDE = "log={snapshots: 3, embedded: 10, curve_points: 4}"
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="uses fork and Linux's limits")


class StopError(Exception):
    pass


def fail_on_call(monkeypatch, owner, name, call, error=StopError):
    """Make that call of the function, counted from 1, raise."""
    original, calls = getattr(owner, name), []

    def count_and_call(*arguments):
        calls.append(None)
        if len(calls) == call:
            raise error
        return original(*arguments)

    monkeypatch.setattr(owner, name, count_and_call)


def read_run_records(directory):
    """Return all that a run writes, except its timings."""
    metrics = json.loads(Path(directory, "metrics.json").read_text())
    scores = [item["test"] for item in (metrics, *metrics["baselines"].values())]
    log_directory = Path(directory, "tensorboard")
    embeddings = {
        file.name: file.read_bytes() for file in log_directory.rglob("*") if file.suffix in (".tsv", ".pbtxt")
    }
    return scores, {item.name: toy.read_curves(item) for item in log_directory.iterdir()}, embeddings


@pytest.mark.parametrize(
    "overrides",
    [
        ["camera.effects=preset", "train.precision=bf16"],
        ["model={backbone: dcnet, head: rbf}", "train.optimiser=sgd", "method=cdan"],
        ["model={pretrained: true, frozen: true, head: rbf}", "pseudo_labels.neighbours=3", "camera.effects=preset"],
        ["model.pretrained=true", "pseudo_labels.neighbours=3"],
    ],
)
def test_a_resumed_run_is_the_uninterrupted_one(data, monkeypatch, overrides):
    settings = *data, *overrides, "train.steps=9", LOG_OVERRIDE, "baselines=source_only"
    whole = toy.fit(*settings, "output=whole")
    for call in (5, 9):  # in the method, then in the baseline
        with monkeypatch.context() as patch:
            fail_on_call(patch, Trainer, "train_step", call)
            with pytest.raises(StopError):
                toy.fit(*settings, SAVE_EVERY_STEP, resume=True)
    resumed = toy.fit(*settings, resume=True)
    assert list(Path("runs").iterdir()) == [resumed.folder]
    assert toy.have_same_weights(whole, resumed)
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), atol=0, rtol=0)
    assert read_run_records(whole.folder) == read_run_records(resumed.folder)
    assert not (resumed.folder / "checkpoint.pt").exists()


@pytest.mark.parametrize(
    ("loss", "key", "features"),
    [
        ("ArcFaceLoss", "W", 8),
        ("SoftTripleLoss", "fc", 8),
        ("P2SGradLoss", "weight", 8),
        ("P2SGradLoss", "weight", len(toy.CLASSES)),
        ("ProxyNCALoss", "proxies", len(toy.CLASSES)),
    ],
)
def test_class_weights_resume_as_version_2_of_the_metric_library_kept_them(data, monkeypatch, loss, key, features):
    terms = f"terms.triplet.loss={loss}", "terms.marginal.weight=0", "terms.conditional.weight=0"
    settings = *data, *terms, f"model.features={features}"
    with monkeypatch.context() as patch:
        fail_on_call(patch, Trainer, "train_step", 4)
        with pytest.raises(StopError):
            toy.fit(*settings, SAVE_EVERY_STEP, "output=old")
    state = torch.load("old/checkpoint.pt")
    (name,) = (item for item in state["loss"] if item.endswith(".loss.weight"))
    to_old_layout = torch.clone if key == "proxies" else lambda rows: rows.t().contiguous()
    state["loss"][name.replace("weight", key)] = to_old_layout(state["loss"].pop(name))
    last = max(state["optimiser"])
    state["optimiser"][last] = {moment: to_old_layout(item) for moment, item in state["optimiser"][last].items()}
    del state["format"]
    state["count"], state["tally"] = state.pop("step"), state.pop("metrics")
    if features == len(toy.CLASSES):
        del state["accuracies"]  # as in format 1
    torch.save(state, "old/checkpoint.pt")
    assert toy.have_same_weights(toy.fit(*settings), toy.fit(*settings, "output=old", resume=True))


@pytest.mark.parametrize(
    ("edit_state", "message"),
    [
        (lambda state: state.update(scheduler={}), "unknown keys: scheduler"),
        (lambda state: state["loss"].update({"labeller.votes": torch.ones(3)}), "unknown keys: labeller.votes"),
        (lambda state: state["loss"].pop("labeller.offsets"), "missing keys: labeller.offsets"),
        (lambda state: state.update(format=99), "has format 99"),
    ],
)
def test_a_checkpoint_with_other_keys_is_refused(data, monkeypatch, edit_state, message):
    fit_until_step_4(monkeypatch, *data, "output=out")
    state = torch.load("out/checkpoint.pt")
    edit_state(state)
    torch.save(state, "out/checkpoint.pt")
    with pytest.raises(DirlError, match=message):
        toy.fit(*data, "output=out", resume=True)


def test_a_checkpoint_that_summed_fewer_curves_resumes(data, monkeypatch):
    with monkeypatch.context() as patch:
        fail_on_call(patch, Trainer, "train_step", 3)
        with pytest.raises(StopError):
            toy.fit(*data, SAVE_EVERY_STEP, "output=old")
    state = torch.load("old/checkpoint.pt")
    state["metrics"] |= {"shapes": {"loss/total": []}, "totals": state["metrics"]["totals"][:, :1]}
    torch.save(state, "old/checkpoint.pt")
    assert toy.have_same_weights(toy.fit(*data), toy.fit(*data, "output=old", resume=True))


def test_a_full_disk_at_any_write_gives_a_remedy_and_damages_nothing(data, monkeypatch):
    settings = *data, "train.steps=2", "log={snapshots: 1, embedded: 10}", SAVE_EVERY_STEP
    whole = toy.fit(*settings, "output=whole")
    for call in range(1, 99):
        with monkeypatch.context() as patch:
            fail_on_call(patch, files.os, "fsync", call, OSError(errno.ENOSPC, "No space left on device"))
            try:
                toy.fit(*settings, f"output=out{call}")
                break
            except DirlError as error:
                message = str(error)
        assert "disk is full" in message
        assert not list(Path(f"out{call}").rglob("*.part"))
        assert toy.have_same_weights(whole, toy.fit(*settings, f"output=out{call}", resume=True))
        assert read_run_records(f"out{call}") == read_run_records("whole")
    assert call > 12


KILL_SCRIPT = """
import os, random, signal, sys, threading
import torch, torch._dynamo
from dirl import load_recipe
from dirl.commands.fit import fit
from dirl.training.trainer import Trainer

torch.set_num_threads(1)
whole, recipe = (load_recipe("recipes/small_images.yaml", [*sys.argv[1:], f"output={n}"]) for n in ("whole", "out"))
random.seed(0)
for kill in range(10):
    steps, delay = random.randint(1, 4), random.uniform(0, 0.03)
    if (child := os.fork()) == 0:
        save, call = torch.save, Trainer.train_step

        def cut_short(state, stream):
            save(state, stream)
            if steps <= 0:
                stream.truncate(stream.tell() // 2)
                os.kill(os.getpid(), signal.SIGKILL)

        def counted(self, batch):
            global steps
            if (steps := steps - 1) == 0 and kill % 3:
                threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()
            return call(self, batch)

        Trainer.train_step, torch.save = counted, save if kill % 3 else cut_short
        fit(recipe, resume=True)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == signal.SIGKILL
fit(recipe, resume=True)
fit(whole)
"""


@linux_only
def test_ten_sigkills_some_during_a_save_change_no_weight(data):
    settings = *toy.FAST_OVERRIDES, *data, "train.steps=70", SAVE_EVERY_STEP, LOG_OVERRIDE
    subprocess.run([sys.executable, "-c", KILL_SCRIPT, *settings], check=True)
    assert toy.have_same_weights("whole", "out")
    assert read_run_records("whole") == read_run_records("out")


@linux_only
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_the_step_that_it_came_in(cli, data, number):
    settings = *TRAIN, *data, "train.steps=100000", "log.curve_points=100000", "output=out"
    command = [sys.executable, "-m", "dirl", *settings]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, preexec_fn=lambda: signal.signal(number, signal.SIG_DFL)
    ) as process:
        while process.poll() is None and sum(item.stat().st_size for item in Path().glob("out/*/*/events*")) < 40_000:
            time.sleep(0.05)
        assert "Another process is writing to" in cli(*settings, "--resume").stderr
        time.sleep(random.Random(number).random() / 10)
        process.send_signal(number)
        stderr = process.stderr.read()
    assert process.returncode in (-number, 128 + number)
    assert f"saved at step {int(torch.load('out/checkpoint.pt')['step'])}." in stderr
    assert "Traceback" not in stderr


def fit_until_step_4(monkeypatch, *settings):
    with monkeypatch.context() as patch:
        fail_on_call(patch, Trainer, "train_step", 4)
        with pytest.raises(StopError):
            toy.fit(*settings, SAVE_EVERY_STEP)


def test_other_settings_other_data_or_a_damaged_checkpoint_are_refused(cli, data, monkeypatch):
    fit_until_step_4(monkeypatch, *data, "output=out")
    resume, saved = (*TRAIN, *data, "output=out", "--resume"), Path("out/checkpoint.pt").read_bytes()
    assert "--resume" in cli(*resume[:-1]).stderr
    assert "train.lr was 0.008" in cli(*resume, "train.lr=0.1").stderr
    assert "finish this run with --resume" in cli("predict", "out", "test.npz", "--out", "p.csv").stderr
    middle = len(saved) // 2
    for damaged in (saved[:middle], saved[:middle] + bytes(999) + saved[middle + 999 :]):
        Path("out/checkpoint.pt").write_bytes(damaged)
        assert "checkpoint.pt is damaged" in cli(*resume).stderr
    Path("out/checkpoint.pt").write_bytes(saved)
    toy.save_npz("source.npz", *toy.make_shapes(60, seed=9))
    assert "have changed" in cli(*resume).stderr
    assert Path("out/checkpoint.pt").read_bytes() == saved


def test_resuming_finds_its_own_run_among_others_and_leaves_a_finished_one_alone(data, monkeypatch):
    fit_until_step_4(monkeypatch, *data)
    toy.fit(*data, "train.seed=1")
    first = toy.fit(*data, resume=True)
    assert first.folder == Path("runs/small_images")
    before = {file: file.read_bytes() for file in first.folder.rglob("*") if file.is_file()}
    again = toy.fit(*data, resume=True)
    assert (again.folder, again.outcome) == (first.folder, first.outcome)
    assert {file: file.read_bytes() for file in first.folder.rglob("*") if file.is_file()} == before


def test_a_locked_directory_is_refused(data):
    Path("out").mkdir()
    with FileLock("out/.lock"), pytest.raises(DirlError, match="Another process"):
        toy.fit(*data, "output=out")


NAN_TERM = """
import torch
from dirl.adapt import Losses, Term

class NanTerm(Term):
    calls = 0

    def forward(self, batch):
        self.calls += 1
        return Losses({"value": batch.features.mean() * (torch.nan if self.calls == 4 else 0)})
"""


@pytest.mark.parametrize("saving", [SAVE_EVERY_STEP, "log.curve_points=1"])
def test_a_loss_that_is_not_finite_is_named_and_the_last_good_checkpoint_stays(data, saving):
    Path("nan_term.py").write_text(NAN_TERM)
    with pytest.raises(DirlError, match="loss/odd_value was not finite"):
        toy.fit(*data, "terms.odd.loss=nan_term:NanTerm", saving, "output=out")
    if saving == SAVE_EVERY_STEP:
        assert (
            checkpoint.read_checkpoint(
                Path("out/checkpoint.pt"), toy.load_unchecked_domains(*data).compute_fingerprint()
            )["step"]
            == 3
        )
        restarted = toy.fit(*data, "model.weights=out/checkpoint.pt")
        assert all(item.isfinite().all() for item in restarted.model.parameters())


def test_running_out_of_memory_gives_a_remedy(data, monkeypatch):
    monkeypatch.setattr(Trainer, "train_step", lambda *_: torch.empty(2**58, dtype=torch.uint8))
    with pytest.raises(DirlError, match=r"not enough memory.*train\.batch"):
        toy.fit(*data)


@linux_only
def test_a_write_that_the_system_refuses_halfway_keeps_the_earlier_checkpoint(data, monkeypatch):
    fit_until_step_4(monkeypatch, *data, "output=out")
    saved = Path("out/checkpoint.pt").read_bytes()
    os.symlink("/dev/full", "out/checkpoint.pt.part")
    with pytest.raises(DirlError, match="disk is full"):
        dirl.fit(toy.load_recipe(*data, "output=out"), resume=True)
    assert Path("out/checkpoint.pt").read_bytes() == saved
