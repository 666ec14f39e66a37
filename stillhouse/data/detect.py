"""Detection of the format of a local file or directory."""

import re
from pathlib import Path

from natsort import natsorted

from stillhouse.data.archives import ARCHIVE_SUFFIX_PATTERN
from stillhouse.data.codec.manifest import MANIFEST_FILENAME
from stillhouse.data.codec.records import SourceFiles
from stillhouse.data.codec.streams import COMPRESSION_SUFFIX_PATTERN, read_header
from stillhouse.data.formats import imagefolder
from stillhouse.data.formats.imagefolder.annotations import is_companion_table
from stillhouse.data.formats.imagefolder.path_index import ImagePathIndex
from stillhouse.data.formats.registry import FORMATS
from stillhouse.data.locate import (
    AUXILIARY_SUFFIX_PATTERN,
    SourceUnavailableError,
    check_file_content,
    list_visible_files,
)
from stillhouse.utils.errors import StillhouseError

# Beside files of another format, up to this many images in one directory are previews of the data.
_MAX_PREVIEW_IMAGES = 8

_UNSUPPORTED_FORMAT_HINTS = {
    r"\.mat$": "a MATLAB file. Read it with scipy.io.loadmat",
    r"\.(h5|hdf5?|nc)$": "an HDF5 file. Read it with h5py",
    r"\.(pt|pth)$": "a torch file. Read it with torch.load",
    r"\.(arrow|feather)$": "an Arrow file. Read it with pyarrow",
    r"\.mdb$": "an LMDB database. Read it with lmdb",
    r"\.(nii(\.gz)?|fits?)$": "a scientific image file. Read it with nibabel or astropy",
}
_UNSUPPORTED_ARCHIVE_PATTERN = re.compile(r"\.(rar|7z|zst|lz4)$", re.IGNORECASE)

PathsByFormat = dict[str, list[str]]  # format name -> paths relative to the source's root


def detect_format(path: Path) -> tuple[str, SourceFiles]:
    """Return the name of the format of the file or directory at `path`, and its files.

    Raises:
        StillhouseError: If `path` contains no supported format, or more than one.
    """
    if path.is_dir():
        root = path
        all_paths = list_visible_files(path)
        paths_by_format = _group_by_format(root, all_paths)
    else:
        root = path.parent
        all_paths = [path.name]
        file_format = _detect_by_content(path) or _detect_by_name(path)
        paths_by_format = {file_format: [path.name]} if file_format else {}

    if "imagefolder" in paths_by_format and len(paths_by_format) > 1:
        paths_by_format = _drop_companion_files(root, paths_by_format)
        if len(paths_by_format) > 1 and _are_preview_images(paths_by_format["imagefolder"]):
            del paths_by_format["imagefolder"]
    if len(paths_by_format) > 1:
        raise _build_mixed_formats_error(path, paths_by_format)
    if not paths_by_format:
        raise _build_no_format_error(path, root, all_paths)

    ((format_name, data_paths),) = paths_by_format.items()
    data_path_set = set(data_paths)
    other_paths = [
        relative_path
        for relative_path in all_paths
        if relative_path not in data_path_set and Path(relative_path).name != MANIFEST_FILENAME
    ]
    if format_name != "imagefolder":
        data_paths = natsorted(_drop_compressed_duplicates(data_paths))
    return format_name, SourceFiles(root, data_paths, other_paths)


def _group_by_format(root: Path, relative_paths: list[str]) -> PathsByFormat:
    paths_by_format: PathsByFormat = {}
    for relative_path in relative_paths:
        format_name = _detect_directory_entry(root, relative_path)
        if format_name:
            paths_by_format.setdefault(format_name, []).append(relative_path)
    return paths_by_format


def _detect_directory_entry(root: Path, relative_path: str) -> str | None:
    # Image files, and auxiliary files (possibly one per image), are too many to open here.
    if imagefolder.FILENAME_PATTERN.search(relative_path):
        return "imagefolder"
    if AUXILIARY_SUFFIX_PATTERN.search(relative_path):
        return None

    path = root / relative_path
    format_by_name = _detect_by_name(path)
    if format_by_name == "csv":
        # A table without pixel columns, such as Kaggle's sample_submission.csv, has no images.
        return _detect_by_content(path)
    if format_by_name:
        return _detect_by_content(path) or format_by_name
    if ARCHIVE_SUFFIX_PATTERN.search(path.name) or not path.is_file():
        return None
    return _detect_by_header(path)


def _detect_by_name(path: Path) -> str | None:
    for format_name, format_module in FORMATS.items():
        if format_module.FILENAME_PATTERN.search(path.name):
            return format_name
    return None


def _detect_by_content(path: Path) -> str | None:
    """Detect the format of a file that is expected to hold data; raise if it cannot hold any."""
    if imagefolder.FILENAME_PATTERN.search(path.name):
        return "imagefolder"  # a corrupt image is reported later, with all unreadable images
    check_file_content(path)
    return _detect_by_header(path)


def _detect_by_header(path: Path) -> str | None:
    header = read_header(path)
    for format_name, format_module in FORMATS.items():
        if format_module.matches_header(header):
            return format_name
    return None


def _drop_companion_files(root: Path, paths_by_format: PathsByFormat) -> PathsByFormat:
    """Remove the tables that describe the image files, and the arrays derived from them."""
    image_paths = paths_by_format["imagefolder"]
    image_index = ImagePathIndex(image_paths)

    def is_companion(format_name: str, relative_path: str) -> bool:
        if relative_path.lower().endswith(".npy"):
            return len(image_paths) > _MAX_PREVIEW_IMAGES
        is_table = format_name in ("csv", "parquet")
        return is_table and is_companion_table(root / relative_path, image_index)

    remaining: PathsByFormat = {}
    for format_name, relative_paths in paths_by_format.items():
        data_paths = [path for path in relative_paths if not is_companion(format_name, path)]
        if data_paths:
            remaining[format_name] = data_paths
    return remaining


def _are_preview_images(image_paths: list[str]) -> bool:
    if len(image_paths) > _MAX_PREVIEW_IMAGES:
        return False
    return len({Path(path).parent for path in image_paths}) == 1


def _drop_compressed_duplicates(relative_paths: list[str]) -> list[str]:
    """Remove each compressed file whose decompressed copy is in `relative_paths` too."""
    existing_paths = set(relative_paths)

    def has_decompressed_copy(path: str) -> bool:
        decompressed_path = re.sub(COMPRESSION_SUFFIX_PATTERN, "", path)
        return decompressed_path != path and decompressed_path in existing_paths

    return [path for path in relative_paths if not has_decompressed_copy(path)]


def _build_mixed_formats_error(path: Path, paths_by_format: PathsByFormat) -> StillhouseError:
    examples = " and ".join(f"{name} ({paths[0]})" for name, paths in paths_by_format.items())
    return StillhouseError(
        f"{path} contains several formats: {examples}. "
        "Specify one file, or a directory with one format.",
        reason="mixed_formats",
    )


def _build_no_format_error(path: Path, root: Path, relative_paths: list[str]) -> StillhouseError:
    for relative_path in relative_paths:
        for pattern, hint in _UNSUPPORTED_FORMAT_HINTS.items():
            if re.search(pattern, relative_path, re.IGNORECASE):
                return StillhouseError(
                    f"Stillhouse does not read {root / relative_path}, {hint}, and save the "
                    "images and labels with numpy.savez(FILE, x=images, y=labels).",
                    reason="unsupported_format",
                )
        if _UNSUPPORTED_ARCHIVE_PATTERN.search(relative_path):
            return StillhouseError(
                f"Stillhouse does not extract {root / relative_path}. "
                "Extract it yourself, or convert it to a zip archive.",
                reason="unsupported_archive",
            )
    error_class = StillhouseError if relative_paths else SourceUnavailableError
    return error_class(
        f"{path} contains no images in a supported format: {', '.join(FORMATS)}.",
        reason="no_images",
    )
