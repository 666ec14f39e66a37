"""`stillhouse.save`: atomic export of a `Dataset` in any supported format."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np

from stillhouse.artifacts.dataset import SPLIT_NAMES, Dataset, Split
from stillhouse.data.codec.manifest import MANIFEST_FILENAME, Manifest, load_manifest
from stillhouse.data.formats.registry import FORMATS
from stillhouse.utils.atomic import write_atomically
from stillhouse.utils.errors import StillhouseError

_DISPOSABLE_FILENAMES = (".keep", ".DS_Store")


def save(
    data: Dataset, path: str | os.PathLike[str], format: str, *, overwrite: bool = False
) -> None:
    """Write `data` as a directory, or as one file if `path` ends in a suffix of `format`.

    Args:
        overwrite: Replace a file, or a directory that contains only an earlier export. No other
            non-empty directory is ever replaced.

    Raises:
        StillhouseError: If the dataset or the destination is invalid, or writing fails. An
            existing destination is then unchanged.
    """
    check_destination(Path(path), format, overwrite)
    dataset = _normalize_dataset(data)
    is_single_file = _has_single_file_suffix(Path(path), format)
    try:
        _write_export(dataset, Path(path).expanduser().resolve(), format, is_single_file)
    except OSError as error:
        raise StillhouseError(
            f"Cannot write {path}: {error.strerror or error}.", reason="write_failed"
        ) from error
    except UnicodeEncodeError as error:
        raise StillhouseError(
            f"Cannot write {path}: the name {error.object!r} is not Unicode. Rename that file.",
            reason="write_failed",
        ) from error


def check_destination(path: Path, format: str, overwrite: bool) -> None:
    """Raise unless `save` may write to `path`. This is cheap, so call it before a long read."""
    if format not in FORMATS:
        raise StillhouseError(
            f"Unknown format {format!r}. The formats are: {', '.join(FORMATS)}.",
            reason="unknown_format",
        )
    is_single_file = _has_single_file_suffix(path, format)
    path = path.expanduser()
    suffix_formats = [name for name in FORMATS if _has_single_file_suffix(path, name)]
    if suffix_formats and not is_single_file:
        raise StillhouseError(
            f"{path} has a suffix of the {suffix_formats[0]} format, not of {format}. "
            "Change the suffix or the format.",
            reason="suffix_mismatch",
        )
    if os.path.exists(path):  # noqa: PTH110 (never raises)
        _check_existing_destination(path, is_single_file, overwrite)


def _check_existing_destination(path: Path, is_single_file: bool, overwrite: bool) -> None:
    if Path.cwd().is_relative_to(path.resolve()):
        raise StillhouseError(
            f"{path} contains the working directory. Specify a new directory inside it.",
            reason="invalid_destination",
        )
    has_expected_type = path.is_file() if is_single_file else path.is_dir()
    if not has_expected_type:
        expected_type = "file" if is_single_file else "directory"
        raise StillhouseError(
            f"{path} exists and is not a {expected_type}. Choose another name.",
            reason="invalid_destination",
        )
    if path.is_dir():
        if not any(path.iterdir()):
            return
        untracked_files = _list_files_outside_manifest(path)
        if untracked_files:
            raise StillhouseError(
                f"{path} contains {untracked_files[0]}, which Stillhouse did not write. "
                "Choose a new or empty directory.",
                reason="destination_not_an_export",
            )
    if not overwrite:
        raise StillhouseError(
            f"{path} exists. Choose another name, or replace it with `--overwrite` or "
            "`overwrite=True`.",
            reason="destination_exists",
        )


def _has_single_file_suffix(path: Path, format_name: str) -> bool:
    return path.suffix.lower() in FORMATS[format_name].SINGLE_FILE_SUFFIXES


def _list_files_outside_manifest(directory: Path) -> list[str]:
    manifest = load_manifest(directory)
    exported_files = {MANIFEST_FILENAME, *manifest.files, *manifest.ids} if manifest else set()
    existing_files = {
        path.relative_to(directory).as_posix()
        for path in directory.rglob("*")
        if (path.is_symlink() or not path.is_dir()) and path.name not in _DISPOSABLE_FILENAMES
    }
    return sorted(existing_files - exported_files)


def _write_export(dataset: Dataset, path: Path, format_name: str, is_single_file: bool) -> None:
    format_module = FORMATS[format_name]
    with write_atomically(path, replace_directory=not is_single_file) as temp_path:
        if is_single_file:
            format_module.write_dataset(dataset, temp_path)
            return
        temp_path.mkdir()
        format_module.write_dataset(dataset, temp_path)
        manifest_path = temp_path / MANIFEST_FILENAME
        if not manifest_path.exists():  # a format may write its own
            filenames = sorted(entry.name for entry in temp_path.iterdir())
            manifest = replace(Manifest.from_dataset(dataset, format_name), files=filenames)
            manifest_path.write_bytes(manifest.to_bytes())


def _normalize_dataset(dataset: Dataset) -> Dataset:
    """Validate `dataset`; return its non-empty splits in `SPLIT_NAMES` order, in fixed dtypes."""
    for name in dataset.splits:
        if name not in SPLIT_NAMES:
            raise StillhouseError(
                f"A split is named {name!r}. Use {', '.join(SPLIT_NAMES)}.",
                reason="invalid_dataset",
            )
    split_names = [name for name in SPLIT_NAMES if name in dataset.splits and len(dataset[name])]
    if not split_names:
        raise StillhouseError("The dataset has no images to save.", reason="invalid_dataset")
    if len({dataset[name].images.shape[1:] for name in split_names}) > 1:
        raise StillhouseError(
            "The splits' images differ in shape. Load them with one `size`.",
            reason="invalid_dataset",
        )
    class_count = len(dataset.classes)
    splits = {name: _normalize_split(name, dataset[name], class_count) for name in split_names}
    return Dataset([str(class_name) for class_name in dataset.classes], splits)


def _normalize_split(split_name: str, split: Split, class_count: int) -> Split:
    def build_error(requirement: str) -> StillhouseError:
        message = f"The {split_name} split needs {requirement}."
        return StillhouseError(message, reason="invalid_dataset")

    images = np.asarray(split.images)
    if images.dtype != np.uint8 or images.shape[3:] not in ((1,), (3,)) or not images.size:
        raise build_error("images that are uint8, N×H×W×1 or N×H×W×3")
    image_count = len(images)

    labels = None
    if split.labels is not None:
        labels = np.asarray(split.labels)
        is_integer_vector = labels.shape == (image_count,) and labels.dtype.kind in "iu"
        if not is_integer_vector or labels.min() < 0 or labels.max() >= class_count:
            raise build_error(f"integer labels from 0 to {class_count - 1}, one for each image")
        labels = labels.astype("<i8")

    soft_labels = None
    if split.soft_labels is not None:
        soft_labels = np.asarray(split.soft_labels, "<f4")
        if soft_labels.shape != (image_count, class_count):
            raise build_error(f"soft labels of shape {image_count}×{class_count}")

    ids = np.asarray(split.ids)
    if ids.shape != (image_count,):
        raise build_error("one id for each image")
    if ids.dtype != object:
        ids = ids.astype(str).astype(object)
    return Split(np.ascontiguousarray(images), labels, ids, soft_labels)
