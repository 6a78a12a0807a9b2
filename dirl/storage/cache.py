"""The disk cache: its location, its entries and its size limit.

It has one directory per kind, with one subdirectory per entry. A process holds one lock file, which the operating
system releases however the process ends, and writes a marker file with that lock's name in each entry that it uses.
An entry is evicted only if none of its markers names a held lock.
"""

import hashlib
import os
import re
import shutil
import time
import uuid
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple, get_args

from filelock import FileLock, Timeout
from platformdirs import user_cache_path

from dirl.errors import DirlError

CacheKind = Literal["images", "features", "renders"]
CACHE_KINDS: tuple[CacheKind, ...] = get_args(CacheKind)
DEFAULT_LIMIT_GB = 20
NAME_LENGTH = 24
PROCESS_LOCK_PREFIX, MARKER_SUFFIX = ".process-", ".in-use"
# Trimming scans the whole cache. The interval between scans is at least this multiple of a scan's duration.
TRIM_INTERVAL_RATIO = 20
_PINNED_ENTRIES: dict[Path, CacheEntry] = {}
_PROCESS_LOCKS: weakref.WeakValueDictionary[tuple[Path, int], _ProcessLock] = weakref.WeakValueDictionary()
_NEXT_TRIM_TIMES: dict[tuple[Path, int], float] = {}  # by cache directory and limit


class CacheEntryInfo(NamedTuple):
    """The location, size and last use of one entry."""

    kind: CacheKind
    directory: Path
    size: int  # in bytes
    last_used: float  # the time at which it was last opened


class _ProcessLock:
    """A lock file in `cache_directory` that is held for the lifetime of this object."""

    def __init__(self, cache_directory: Path) -> None:
        self.file = cache_directory / f"{PROCESS_LOCK_PREFIX}{uuid.uuid4().hex}"
        lock = FileLock(self.file, thread_local=False)
        lock.acquire()
        weakref.finalize(self, _delete_owned_file, self.file, os.getpid(), lock)


class CacheEntry:
    """The directory for `key`, which is protected from eviction for the lifetime of this object.

    Opening an entry trims the rest of the cache to its limit, in amortised constant time.
    """

    def __init__(self, kind: CacheKind, key: object) -> None:
        self.directory = get_cache_directory() / kind / hashlib.sha256(ascii(key).encode()).hexdigest()[:NAME_LENGTH]
        with _create_cache_lock():
            self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._process_lock = _get_process_lock()
            marker = self.directory / f"{self._process_lock.file.name}.{uuid.uuid4().hex[:8]}{MARKER_SUFFIX}"
            marker.touch()
            os.utime(self.directory)
        weakref.finalize(self, _delete_owned_file, marker, os.getpid())
        _trim_cache_if_due()


def pin_cache_entry(kind: CacheKind, key: object) -> Path:
    """Return the directory of a `CacheEntry` that stays in use until this process ends."""
    entry = CacheEntry(kind, key)
    return _PINNED_ENTRIES.setdefault(entry.directory, entry).directory


def get_cache_directory() -> Path:
    """Return `DIRL_CACHE`, or else the platform's cache directory for dirl."""
    return Path(os.environ.get("DIRL_CACHE") or user_cache_path("dirl", appauthor=False)).expanduser()


def get_cache_limit() -> int:
    """Return the limit on the total size of the entries, in bytes, from `DIRL_CACHE_GB`."""
    text = os.environ.get("DIRL_CACHE_GB") or str(DEFAULT_LIMIT_GB)
    if not re.fullmatch(r"[0-9]*\.?[0-9]+(e-?[0-9]{1,2})?", text.strip()):
        raise DirlError(f"DIRL_CACHE_GB is '{text}'. Give a number of gigabytes, such as {DEFAULT_LIMIT_GB}.")
    return round(float(text) * 1e9)


def list_cache() -> list[CacheEntryInfo]:
    """Return the entries, least recently used first. Other directories under `DIRL_CACHE` may not be dirl's."""
    entries = []
    for kind in CACHE_KINDS:
        for directory in (get_cache_directory() / kind).glob("[0-9a-f]" * NAME_LENGTH):
            with suppress(FileNotFoundError):  # another process has just deleted it
                if directory.is_dir() and not directory.is_symlink():
                    entries.append(
                        CacheEntryInfo(kind, directory, get_directory_size(directory), directory.stat().st_mtime)
                    )
    return sorted(entries, key=lambda entry: entry.last_used)


def get_directory_size(directory: Path) -> int:
    """Return the total size of the files under `directory`, in bytes. Symbolic links are not followed."""
    size = 0
    for parent, _, names in os.walk(directory):
        for name in names:
            with suppress(FileNotFoundError):
                size += os.lstat(os.path.join(parent, name)).st_size
    return size


def trim_cache(limit: int) -> list[CacheEntryInfo]:
    """Evict least recently used entries until the rest fit in `limit` bytes, and return them. 0 clears the cache."""
    entries, deleted = list_cache(), []
    size = sum(entry.size for entry in entries)
    # Decoded images are evicted first: a gigabyte of them takes seconds to recompute, features or renders take hours.
    for entry in sorted(entries, key=lambda entry: entry.kind != "images"):
        if limit and size <= limit:
            break
        # In a shared cache, another user's entry raises OSError and is skipped.
        with suppress(OSError), _create_cache_lock():
            if not _is_in_use(entry.directory):
                # Rename first, so that an interrupted deletion leaves no partial entry under its key.
                shutil.rmtree(entry.directory.rename(entry.directory.with_name(uuid.uuid4().hex[:NAME_LENGTH])))
                deleted.append(entry)
                size -= entry.size
    for file in get_cache_directory().glob(f"{PROCESS_LOCK_PREFIX}*"):
        with suppress(OSError), _create_cache_lock():
            if not _is_locked(file):  # its process was killed
                file.unlink()
    return deleted


def _trim_cache_if_due() -> None:
    directory, limit, start_time = get_cache_directory(), get_cache_limit(), time.monotonic()
    if start_time >= _NEXT_TRIM_TIMES.get((directory, limit), start_time):
        trim_cache(limit)
        end_time = time.monotonic()
        _NEXT_TRIM_TIMES[directory, limit] = end_time + TRIM_INTERVAL_RATIO * (end_time - start_time)


def _create_cache_lock() -> FileLock:
    """Return the lock that prevents an entry from being opened between its in-use check and its deletion."""
    get_cache_directory().mkdir(parents=True, exist_ok=True)
    return FileLock(get_cache_directory() / ".lock")


def _get_process_lock() -> _ProcessLock:
    """Return this process's lock in the cache directory. The caller must hold the cache lock."""
    key = get_cache_directory(), os.getpid()
    lock = _PROCESS_LOCKS.get(key)
    if lock is None or not lock.file.exists():  # the user may have deleted the cache directory
        lock = _PROCESS_LOCKS[key] = _ProcessLock(key[0])
    return lock


def _is_in_use(directory: Path) -> bool:
    lock_names = {marker.name.rsplit(".", 2)[0] for marker in directory.glob(f"{PROCESS_LOCK_PREFIX}*{MARKER_SUFFIX}")}
    return any(_is_locked(get_cache_directory() / name) for name in lock_names)


def _is_locked(file: Path) -> bool:
    if not file.exists():
        return False
    try:
        with FileLock(file, timeout=0):
            return False
    except Timeout:
        return True


def _delete_owned_file(file: Path, owner_pid: int, lock: FileLock | None = None) -> None:
    # A forked child, such as a DataLoader's worker, inherits the finalisers and must not run them.
    if os.getpid() == owner_pid:
        with suppress(OSError):
            if lock:
                lock.release()
            file.unlink()
