"""Lists the files of a local source, with a hash of each file's content."""

import json
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import xxhash

from stillhouse.utils import paths
from stillhouse.utils.atomic import write_bytes_atomically
from stillhouse.utils.filesystem import walk_files

FileHashes = dict[str, str]  # content hashes, by path relative to the source root

STABLE_AGE_SECONDS = 1.0  # a file that has not changed for this long is considered complete

# Browsers and transfer tools rename these files when they are complete.
_PARTIAL_FILE_SUFFIXES = (".part", ".partial", ".filepart", ".crdownload", ".tmp")
_HASH_CACHE_DIRECTORY = paths.STATE_DIRECTORY / "listings"
_READ_CHUNK_BYTES = 1 << 18


class _FileStat(NamedTuple):
    size: int
    change_time_ns: int  # the later of mtime and ctime


def get_source_root(source: Path) -> Path:
    """Return the directory that the paths in a source's `FileHashes` are relative to."""
    return source if source.is_dir() else source.parent


def hash_source_files(source: Path) -> FileHashes:
    """Return the hashes of all files in `source`, which is a directory or a single file."""
    return _hash_files(source, _stat_files(source))


def list_stable_files(source: Path) -> tuple[FileHashes, list[str]]:
    """Return the hashes of the complete files, and the paths of those still being written.

    Blocks for up to `STABLE_AGE_SECONDS` if a file has changed recently.
    """
    stats_before = _stat_files(source)
    last_change_ns = max((stat.change_time_ns for stat in stats_before.values()), default=0)
    seconds_until_stable = last_change_ns / 1e9 + STABLE_AGE_SECONDS - time.time()
    time.sleep(min(STABLE_AGE_SECONDS, max(0, seconds_until_stable)))

    hashes = _hash_files(source, stats_before)
    open_paths = _list_files_open_for_writing()
    stats_after = _stat_files(source)
    root = get_source_root(source).resolve()
    stable_hashes = {
        name: digest
        for name, digest in hashes.items()
        if stats_before[name] == stats_after.get(name) and f"{root}/{name}" not in open_paths
    }
    pending_files = sorted(stats_after.keys() - stable_hashes.keys())
    return stable_hashes, pending_files


def _stat_files(source: Path) -> dict[str, _FileStat]:
    """Return each file's size and change time, sorted by relative path."""
    files: Iterable[tuple[str, os.DirEntry | Path]]
    if source.is_dir():
        files = walk_files(source, should_skip=lambda name: name.endswith(_PARTIAL_FILE_SUFFIXES))
    else:
        files = [(source.name, source)]
    stats = {}
    for name, file in files:
        with suppress(FileNotFoundError):  # deleted since it was listed
            stat = file.stat(follow_symlinks=file.is_file())  # for a broken link, the link itself
            stats[name] = _FileStat(stat.st_size, max(stat.st_mtime_ns, stat.st_ctime_ns))
    return dict(sorted(stats.items()))


def _hash_files(source: Path, stats: dict[str, _FileStat]) -> FileHashes:
    """Hash the files in `stats`. Hashes are cached on disk, so only changed files are read."""
    source_key = xxhash.xxh3_64_hexdigest(os.fsencode(source.resolve()))
    cache_path = _HASH_CACHE_DIRECTORY / f"{source_key}.json"
    cached_entries: dict[str, list] = {}  # each entry is [size, change_time_ns, hash]
    with suppress(FileNotFoundError, ValueError):
        cached_entries = json.loads(cache_path.read_bytes())

    root = get_source_root(source)
    entries = {}
    for name, stat in stats.items():
        entry = cached_entries.get(name, [])
        if tuple(entry[:2]) != stat:
            entry = [stat.size, stat.change_time_ns, _hash_file(root / name)]
        entries[name] = entry
    if entries != cached_entries:
        write_bytes_atomically(cache_path, json.dumps(entries).encode())
    return {name: entry[2] for name, entry in entries.items()}


def _hash_file(path: Path) -> str:
    digest = xxhash.xxh3_64()
    try:
        with path.open("rb", buffering=0) as stream:
            while chunk := stream.read(_READ_CHUNK_BYTES):
                digest.update(chunk)
    except FileNotFoundError, PermissionError:
        return "unreadable"  # the prepare stage reports it with the other unreadable files
    return digest.hexdigest()


def _list_files_open_for_writing() -> set[str]:
    """Detect stalled copies. Only Linux reports open modes, and only for the user's processes."""
    import psutil

    return {
        file.path
        for process in psutil.process_iter(["open_files"])
        for file in process.info["open_files"] or ()
        if getattr(file, "mode", "r") != "r"
    }
