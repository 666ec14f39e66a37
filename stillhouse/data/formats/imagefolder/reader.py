"""Reading a tree of image files as batches of encoded images."""

import math
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

import numpy as np

from stillhouse.data.codec.labels import sort_naturally
from stillhouse.data.codec.limits import MAX_IMAGE_BYTES
from stillhouse.data.codec.manifest import Manifest, find_export_manifest, load_manifest
from stillhouse.data.codec.records import (
    MAX_BATCH_BYTES,
    MAX_BATCH_RECORDS,
    RecordBatch,
    SourceFiles,
    to_object_array,
)
from stillhouse.data.formats.imagefolder import layout
from stillhouse.data.formats.imagefolder.labelling import assign_labels
from stillhouse.data.formats.imagefolder.path_index import IMAGE_SUFFIX_PATTERN

_MAGIC_PATTERN = re.compile(
    rb"\x89PNG|\xff\xd8\xff|GIF8|II\*\0|MM\0\*|RIFF....WEBP|BM....\0{4}|....ftyp(hei[cx]|avif)",
    re.DOTALL,
)
_FIRST_READ_BYTES = 2**16
_OPEN_FLAGS = os.O_RDONLY | getattr(os, "O_BINARY", 0)
_OPEN_COST_BYTES = 20_000  # opening a file takes about as long as decoding this many bytes
_NO_LABEL = -1


def matches_header(header: bytes) -> bool:
    return _MAGIC_PATTERN.match(header) is not None


def read_batches(source: SourceFiles) -> Iterator[RecordBatch]:
    """Yield the files of each split by label and path, or in the order of an export's manifest."""
    wrapper, tree = _build_tree(source)
    root = source.root.joinpath(*wrapper)
    root_manifest = load_manifest(root.absolute())
    manifest = root_manifest or find_export_manifest(root.absolute())
    if manifest and manifest.format != "imagefolder":
        manifest = None
    assignment = assign_labels(source, root, tree, is_export=manifest is not None)
    classes, label_by_name = _number_classes(set(assignment.classes.values()), manifest)

    groups: dict[tuple[str | None, bool], list[tuple[str, int]]] = {}
    for path, split in assignment.splits.items():
        label = label_by_name.get(assignment.classes.get(path), _NO_LABEL)
        groups.setdefault((split, label != _NO_LABEL), []).append((path, label))

    # The manifest's paths start with the split's directory, which may be `root` itself.
    wrapper_length = sum(len(name) + 1 for name in wrapper)
    manifest_prefix = "" if root_manifest else f"{root.absolute().name}/"
    exported_ids = manifest.ids if manifest else {}
    exported_order = {path: index for index, path in enumerate(exported_ids)}

    def get_exported_index(record: tuple[str, int]) -> int:
        return exported_order.get(manifest_prefix + record[0][wrapper_length:], len(exported_order))

    def get_image_id(path: str) -> str:
        inner_path = path[wrapper_length:]
        exported_id = exported_ids.get(manifest_prefix + inner_path)
        return exported_id or IMAGE_SUFFIX_PATTERN.sub("", inner_path)

    stride = _choose_sampling_stride(source, list(assignment.splits))
    for (split, is_labelled), records in groups.items():
        records.sort(key=lambda record: (record[1], record[0].split("/")[:-1]))
        if exported_order:
            records.sort(key=get_exported_index)
        paths = [path for path, _ in records[::stride]]
        labels = np.array([label for _, label in records[::stride]]) if is_labelled else None
        ids = to_object_array([get_image_id(path) for path in paths])
        files = to_object_array(paths)
        group = RecordBatch(source.root, split, None, labels, ids, files=files, classes=classes)
        yield from _iter_file_batches(group, paths)


def _build_tree(source: SourceFiles) -> tuple[layout.Directory, layout.ImageTree]:
    """Return the directories that only wrap the dataset, and the images below them."""
    tree: layout.ImageTree = {}
    for parent, paths in groupby(source.relative_paths, lambda path: path.rpartition("/")[0]):
        directory = tuple(parent.split("/")) if parent else ()
        tree.setdefault(directory, []).extend(paths)
    wrapper = layout.find_wrapper(set(tree))
    for depth in range(len(wrapper)):
        if load_manifest(source.root.joinpath(*wrapper[:depth])):
            wrapper = wrapper[:depth]  # the directories inside an export are never wrappers
            break
    return wrapper, {directory[len(wrapper) :]: paths for directory, paths in tree.items()}


def _number_classes(
    names: set[str], manifest: Manifest | None
) -> tuple[list[str], dict[str | None, int]]:
    """Return the class names, and the label of each of `names`. An export keeps its numbering."""
    exported_classes = manifest.classes if manifest else []
    exported_names = layout.make_class_directory_names(exported_classes)
    new_names = sort_naturally(names - set(exported_names))
    all_names = [*exported_names, *new_names]
    return [*exported_classes, *new_names], {name: label for label, name in enumerate(all_names)}


def _choose_sampling_stride(source: SourceFiles, paths: list[str]) -> int:
    """Return the stride through `paths` that reads about `source.max_sample_bytes`."""
    if not source.max_sample_bytes:
        return 1
    sample = [source.root / path for path in paths[:: len(paths) // 100 + 1]]
    mean_size = sum(path.stat().st_size for path in sample if path.exists()) / len(sample)
    stride = math.ceil((mean_size + _OPEN_COST_BYTES) * len(paths) / source.max_sample_bytes)
    if stride > 1:
        source.notes.append(f"Sampled one in {stride} of the {len(paths):,} images.")
    return stride


def _iter_file_batches(group: RecordBatch, paths: list[str]) -> Iterator[RecordBatch]:
    """Yield bounded slices of `group`, with the contents of `paths` as their images."""
    root = str(group.path)
    contents: list[bytes | Exception] = []
    byte_count = 0
    for end, path in enumerate(paths, 1):
        content = _read_file(f"{root}/{path}")
        contents.append(content)
        if isinstance(content, bytes):
            byte_count += len(content)
        if len(contents) == MAX_BATCH_RECORDS or byte_count > MAX_BATCH_BYTES or end == len(paths):
            yield replace(group.take(np.arange(end - len(contents), end)), images=contents)
            contents = []
            byte_count = 0


def _read_file(path: str) -> bytes | Exception:
    """Return the file's content, or the error that makes it an unreadable image."""
    # A raw descriptor: for a small image, a file object costs as much as decoding it.
    try:
        descriptor = os.open(path, _OPEN_FLAGS)
        try:
            content = os.read(descriptor, _FIRST_READ_BYTES)
            while chunk := os.read(descriptor, len(content)):
                if os.fstat(descriptor).st_size > MAX_IMAGE_BYTES:
                    return ValueError(f"it exceeds the limit of {MAX_IMAGE_BYTES // 2**20} MiB")
                content += chunk
            return content
        finally:
            os.close(descriptor)
    except OSError as error:
        return ValueError(error.strerror)
