import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

from dirl.storage import cache
from dirl.storage.cache import CacheEntry, get_cache_directory, list_cache, trim_cache


def create_entry(kind, key):
    entry = CacheEntry(kind, key)
    (entry.directory / "pixels").write_bytes(bytes(1000))
    return entry


def set_use_order(*directories):
    for seconds, directory in enumerate(directories):
        os.utime(directory, (seconds, seconds))


def test_eviction_removes_images_then_least_recently_used_but_no_entry_in_use(monkeypatch):
    in_use = create_entry("images", "held")
    old, reopened, new = (create_entry(kind, kind).directory for kind in ("renders", "features", "images"))
    decoded = create_entry("images", "decoded").directory
    set_use_order(in_use.directory, reopened, old, decoded, new)
    CacheEntry("features", "features")
    monkeypatch.setenv("DIRL_CACHE_GB", "3e-6")
    CacheEntry("images", "another")
    assert [directory.exists() for directory in (in_use.directory, old, reopened, decoded, new)] == [True] * 3 + [
        False
    ] * 2
    monkeypatch.setenv("DIRL_CACHE_GB", "2e-6")
    CacheEntry("images", "another")
    assert [directory.exists() for directory in (in_use.directory, old, reopened)] == [True, False, True]


def test_clear_preserves_datasets_and_unrelated_directories(cli):
    create_entry("images", 1), create_entry("features", 2)
    unrelated_files = [
        get_cache_directory() / name for name in ("datasets/usps.bz2", "images/cats/1.png", "renders/part.png")
    ]
    for file in unrelated_files:
        file.parent.mkdir(parents=True)
        file.write_bytes(bytes(500))
    assert "They take 2.0 kB of 20.0 GB" in (output := cli("cache").stdout)
    assert "Data sets take 500 bytes" in output
    assert "Freed 2.0 kB" in cli("cache", "--clear").stdout
    assert not list_cache()
    assert all(file.exists() for file in unrelated_files)


def test_entry_is_locked_until_its_process_exits(cli):
    code = "from dirl.storage.cache import *; print(pin_cache_entry('renders', 1), flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        directory = process.stdout.readline().decode().strip()
        assert "in use" in cli("cache", "--clear").stdout
        assert os.path.isdir(directory)
        process.kill()
    cli("cache", "--clear")
    assert not os.path.exists(directory)
    assert not list(get_cache_directory().glob(".process-*"))


def test_opening_many_entries_scans_the_cache_in_linear_time(monkeypatch):
    clock = SimpleNamespace(seconds=0, scanned_count=0)

    def record_scan(limit):
        clock.seconds += len(entries) + 1
        clock.scanned_count += len(entries)

    monkeypatch.setattr(cache, "time", SimpleNamespace(monotonic=lambda: clock.seconds))
    monkeypatch.setattr(cache, "trim_cache", record_scan)
    entries = []
    for key in range(200):
        clock.seconds += 10
        entries.append(CacheEntry("renders", key))
    assert 0 < clock.scanned_count < 2 * len(entries)


@pytest.mark.skipif(not os.path.isdir("/dev/fd"), reason="needs a list of the open file descriptors")
def test_entries_share_one_file_descriptor():
    descriptor_count = len(os.listdir("/dev/fd"))
    entries = [CacheEntry("renders", key) for key in range(50)]
    assert len(os.listdir("/dev/fd")) <= descriptor_count + 1
    del entries[20:]
    assert len(trim_cache(0)) == 30


def test_entry_is_protected_after_the_cache_directory_is_deleted():
    entries = [CacheEntry("renders", 1)]
    shutil.rmtree(get_cache_directory(), ignore_errors=True)
    entries.append(CacheEntry("renders", 2))
    trim_cache(0)
    assert entries[1].directory.is_dir()


@pytest.mark.parametrize("limit", ["20GB", "-1", "nan"])
def test_invalid_size_limit_is_reported(cli, monkeypatch, limit):
    monkeypatch.setenv("DIRL_CACHE_GB", limit)
    assert "DIRL_CACHE_GB" in cli("cache").stderr
