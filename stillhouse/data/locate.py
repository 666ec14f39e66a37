"""Resolution of a source (a file, directory, archive or URL) to a local file or directory."""

import filecmp
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from stillhouse.data.archives import ARCHIVE_SUFFIX_PATTERN, extract_archive, is_archive_header
from stillhouse.data.codec.split_names import infer_split
from stillhouse.data.codec.streams import detect_invalid_content, read_header, wrap_read_errors
from stillhouse.data.codec.strings import sanitize_filename
from stillhouse.data.formats import csv
from stillhouse.utils.errors import StillhouseError, check_url
from stillhouse.utils.filesystem import walk_files
from stillhouse.utils.urls import is_url

# Entries that operating systems, file servers and tools create in a user's directories.
IGNORED_NAMES = {
    "__MACOSX",
    "__pycache__",
    "@eaDir",
    "#recycle",
    "#snapshot",
    "$RECYCLE.BIN",
    "Thumbs.db",
    "desktop.ini",
}
# Documentation, annotations and code: files that accompany a dataset but hold no images.
# Workbooks are listed so that these zip files are never detected as npz files.
AUXILIARY_SUFFIX_PATTERN = re.compile(
    r"\.(txt|md|jsonl?|cls|ya?ml|xml|html?|py|ipynb|pdf|dvc|pth?|xls[xmb]?|ods)$", re.IGNORECASE
)

_GZIP_SIGNATURE = b"\x1f\x8b\x08"


class SourceUnavailableError(StillhouseError):
    """The source is unreachable or has no files. It may become available later."""


@contextmanager
def open_local_path(source: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield `source` as a local file or directory, downloaded and extracted if necessary.

    Temporary files are deleted on exit. In a `StillhouseError` raised inside the context, their
    paths are replaced with the name of the source.
    """
    is_remote = isinstance(source, str) and is_url(source)
    path = Path(source).expanduser()
    if not is_remote:
        # Path("") is the working directory, which an empty `source` must not select.
        if not str(source) or not os.path.exists(path):  # noqa: PTH110 (never raises)
            raise StillhouseError(
                f"{source} does not exist. Specify a file, directory, archive or URL.",
                reason="source_not_found",
            )
        if not _find_archives(path):
            yield path
            return

    with TemporaryDirectory(prefix="stillhouse-") as temp_directory:
        extraction_directory = Path(temp_directory, "extracted")
        display_names = {str(extraction_directory): str(source)}
        try:
            if is_remote:
                path = _download_source(str(source), Path(temp_directory, "download"))
                display_names = {str(extraction_directory): path.name, f"{path.parent}/": ""}
            yield _extract_source(path, extraction_directory)
        except StillhouseError as error:
            message = str(error)
            for temp_path, display_name in display_names.items():
                message = message.replace(temp_path, display_name)
            raise error.with_message(message) from error


def list_visible_files(root: Path) -> list[str]:
    """Return the sorted relative paths of the visible files under `root`, following links."""
    with wrap_read_errors(root):
        return sorted(name for name, _ in walk_files(root, IGNORED_NAMES.__contains__))


def check_file_content(path: Path) -> None:
    """Raise if the file is compressed twice, or is the result of a failed download or checkout."""
    header = read_header(path)
    if header.startswith(_GZIP_SIGNATURE):  # read_header has already decompressed it once
        raise StillhouseError(
            f"{path} is compressed twice. Decompress it once, for example with gunzip.",
            reason="double_compression",
        )
    diagnosis = detect_invalid_content(header)
    if diagnosis:
        raise StillhouseError(f"{path} {diagnosis}.", reason="invalid_content")


def _download_source(url: str, output_directory: Path) -> Path:
    # Imported here, so that reading a local source does not load the HTTP client.
    from stillhouse.data.sources.download import download_file, get_url_filename

    check_url(url, "source")
    output_directory.mkdir()
    output_path = output_directory / get_url_filename(url)
    try:
        download_file(url, output_path)
    except StillhouseError as error:
        raise SourceUnavailableError(str(error), reason=error.reason) from None
    return output_path


def _find_archives(path: Path) -> list[Path]:
    """Return `path` if it is an archive, or its archives if they hold all of its images."""
    if path.is_dir():
        with wrap_read_errors(path):
            entries = _list_visible_entries(path)
        archive_paths = [entry for entry in entries if _is_archive_file(entry)]
        other_paths = (entry for entry in entries if not _is_archive_file(entry))
        if archive_paths and all(map(_is_sidecar_file, other_paths)):
            return archive_paths
        return []
    if not path.is_file():
        raise StillhouseError(
            f"{path} is a pipe or a device. Save its content to a file.",
            reason="not_a_regular_file",
        )
    return [path] if is_archive_header(read_header(path)) else []


def _is_archive_file(path: Path) -> bool:
    return bool(ARCHIVE_SUFFIX_PATTERN.search(path.name)) and path.is_file()


def _is_sidecar_file(path: Path) -> bool:
    """Return whether `path` is an auxiliary file or a label table, and so holds no images."""
    if AUXILIARY_SUFFIX_PATTERN.search(path.name):
        return True
    if not path.is_file():
        return False
    if csv.FILENAME_PATTERN.search(path.name):
        return not csv.matches_header(read_header(path))
    return path.name == "metadata.parquet"


def _list_visible_entries(directory: Path) -> list[Path]:
    return sorted(
        entry
        for entry in directory.iterdir()
        if not entry.name.startswith(".") and entry.name not in IGNORED_NAMES
    )


def _extract_source(path: Path, output_directory: Path) -> Path:
    """Extract the archives at `path`, if there are any, and return the root of the dataset."""
    archive_paths = _find_archives(path)
    if not archive_paths:
        return path
    for archive_path in archive_paths:
        check_file_content(archive_path)
        if len(archive_paths) == 1:
            extract_archive(archive_path, output_directory)
        else:
            stem = sanitize_filename(ARCHIVE_SUFFIX_PATTERN.sub("", archive_path.name))
            extract_archive(archive_path, output_directory / stem)

    # A single top-level directory is the dataset's root, so its name is not read as a class.
    root = output_directory
    entries = _list_visible_entries(output_directory)
    if len(entries) == 1 and entries[0].is_dir() and not infer_split(entries[0].name):
        root = entries[0]
    if path.is_dir():
        _link_sidecar_files(path, root)
    return root


def _link_sidecar_files(source_directory: Path, dataset_root: Path) -> None:
    """Link the files beside the archives into `dataset_root`, so that no label table is lost."""
    for path in _list_visible_entries(source_directory):
        if not path.is_file() or _is_archive_file(path):
            continue
        link_path = dataset_root / path.name
        with wrap_read_errors(path):
            if link_path.is_file() and filecmp.cmp(path, link_path, shallow=False):
                continue
            # A different file of the same name was extracted; the label readers must see both.
            while link_path.exists():
                link_path = link_path.with_name(f"external-{link_path.name}")
            link_path.symlink_to(path.resolve())
