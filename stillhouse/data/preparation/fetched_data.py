"""Loading exactly the files that the fetch stage recorded, even while the source changes."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from stillhouse.data.load import LoadResult
from stillhouse.data.sources.listing import FileHashes, get_source_root, hash_source_files
from stillhouse.data.sources.snapshot import FetchRecord
from stillhouse.utils.errors import StillhouseError
from stillhouse.utils.filesystem import create_temp_directory

LoadFn = Callable[[Path], LoadResult]

MAX_LOAD_ATTEMPTS = 3


def load_fetched_data(
    record: FetchRecord, download_directory: Path, load_fn: LoadFn, notes: list[str]
) -> LoadResult | None:
    """Load a local source's listed files, or a remote source's downloads, with `load_fn`.

    Args:
        notes: Receives a note if files were omitted because they were changing.

    Returns:
        None if the source has no files.
    """
    if record.files is None:
        return _load_downloads(record, download_directory, load_fn)
    if not record.files:
        return None
    return _load_listed_files(record, record.files, load_fn, notes)


def _load_downloads(
    record: FetchRecord, download_directory: Path, load_fn: LoadFn
) -> LoadResult | None:
    if not download_directory.exists():
        return None
    paths = list(download_directory.iterdir())
    dataset, statistics = load_fn(paths[0] if len(paths) == 1 else download_directory)
    if record.classes:
        if len(record.classes) != len(dataset.classes):
            raise StillhouseError(
                f"{record.source} names {len(record.classes)} classes, "
                f"but its data has {len(dataset.classes)}. Correct its `classes`.",
                reason="class_count_mismatch",
            )
        dataset = replace(dataset, classes=record.classes)
    return LoadResult(dataset, statistics)


def _load_listed_files(
    record: FetchRecord, listed_files: FileHashes, load_fn: LoadFn, notes: list[str]
) -> LoadResult:
    """Load the listed files that are unchanged, and retry if one changes during the load."""
    source = Path(record.source)
    files = listed_files
    for _ in range(MAX_LOAD_ATTEMPTS):
        files = _select_unchanged_files(source, files)
        if not files:
            break
        try:
            result = _load_through_symlinks(source, files, load_fn)
        except StillhouseError:
            if _select_unchanged_files(source, files) == files:
                raise
            continue
        if _select_unchanged_files(source, files) != files:
            continue

        deferred_files = [*record.pending_files, *sorted(listed_files.keys() - files.keys())]
        if deferred_files:
            notes.append(
                f"Files of {source} that were changing are left for the next run: "
                f"{len(deferred_files):,}, such as {deferred_files[0]}."
            )
        return result
    raise StillhouseError(
        f"{source} has changed since fetch listed it. Run the pipeline again.",
        reason="source_changed",
    )


def _select_unchanged_files(source: Path, files: FileHashes) -> FileHashes:
    current_hashes = hash_source_files(source)
    return {name: digest for name, digest in files.items() if current_hashes.get(name) == digest}


def _load_through_symlinks(source: Path, files: FileHashes, load_fn: LoadFn) -> LoadResult:
    """Load only `files`, through a directory of symlinks. Errors name the original paths."""
    source_root = get_source_root(source)
    resolved_root = source_root.resolve()
    with create_temp_directory("listed") as temp_directory:
        link_root = temp_directory / resolved_root.name
        for parent in {name.rpartition("/")[0] for name in files}:
            (link_root / parent).mkdir(parents=True, exist_ok=True)
        for name in files:
            # Path.symlink_to is much slower, and there may be millions of files.
            os.symlink(f"{resolved_root}/{name}", f"{link_root}/{name}")  # noqa: PTH211
        try:
            return load_fn(link_root if source.is_dir() else link_root / source.name)
        except StillhouseError as error:
            message = str(error).replace(str(link_root), str(source_root))
            raise error.with_message(message) from None
