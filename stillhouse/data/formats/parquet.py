"""Parquet: reads and writes Hugging Face's layout, and reads tables of pixel columns."""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from stillhouse.artifacts.dataset import Dataset, Split
from stillhouse.data.codec import pixel_tables
from stillhouse.data.codec.labels import to_label_vector
from stillhouse.data.codec.limits import check_size_limits
from stillhouse.data.codec.manifest import Manifest, parse_manifest
from stillhouse.data.codec.pixels import convert_to_images
from stillhouse.data.codec.png import encode_pngs
from stillhouse.data.codec.records import (
    MAX_BATCH_BYTES,
    MAX_BATCH_RECORDS,
    RecordBatch,
    SourceFiles,
    iter_shards,
    to_object_array,
)
from stillhouse.data.codec.streams import open_decompressed
from stillhouse.utils.errors import StillhouseError

SINGLE_FILE_SUFFIXES = (".parquet",)
FILENAME_PATTERN = re.compile(r"\.(parquet|pq)$", re.IGNORECASE)

_MAGIC = b"PAR1"
_IMAGE_COLUMNS = ("image", "img", "images", "pixels")
_SHARD_BYTES = 2**29
_ROW_GROUP_BYTES = 2**22
_NO_LABEL = -1  # Hugging Face's label of an unlabelled image


def matches_header(header: bytes) -> bool:
    return header.startswith(_MAGIC)


def read_batches(source: SourceFiles) -> Iterator[RecordBatch]:
    """Yield encoded images as they are read, and pixel arrays last, since they share a scale."""
    array_batches = []
    array_bytes = 0
    for path, split in source:
        for batch in _iter_file_batches(path, split):
            if isinstance(batch.images, list):
                yield batch
            else:
                array_batches.append(batch)
                array_bytes += batch.images.nbytes
                check_size_limits(path, array_bytes)
    yield from convert_to_images(array_batches, source.options.depth)


def write_dataset(dataset: Dataset, path: Path) -> None:
    """Write shards for each split if `path` is a directory, otherwise all splits to that file."""
    if not path.is_dir():
        _write_file(dataset, dataset.splits, path, has_split_column=True)
        return
    for split_name, split in dataset.splits.items():
        for shard_name, shard in iter_shards(split, _SHARD_BYTES):
            shard_path = path / f"{split_name}-{shard_name}.parquet"
            _write_file(dataset, {split_name: shard}, shard_path, has_split_column=False)


def _write_file(
    dataset: Dataset, splits: dict[str, Split], path: Path, has_split_column: bool
) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    schema = _build_schema(dataset, has_split_column)
    # The images are compressed already, and neither they nor the ids repeat.
    options = {"compression": "none", "use_dictionary": False, "write_statistics": False}
    with pq.ParquetWriter(path, schema, write_page_checksum=True, **options) as writer:
        for split_name, split in splits.items():
            for _, group in iter_shards(split, _ROW_GROUP_BYTES):
                images = pa.array(list(encode_pngs(group.images)), pa.binary())
                ids = pa.array(group.ids.tolist(), pa.string())
                soft_labels = group.soft_labels
                columns = {
                    "image": pa.StructArray.from_arrays([images, ids], ["bytes", "path"]),
                    "label": [_NO_LABEL] * len(group) if group.labels is None else group.labels,
                    "soft_labels": [None] * len(group) if soft_labels is None else [*soft_labels],
                    "split": [split_name] * len(group),
                }
                writer.write_table(pa.table({name: columns[name] for name in schema.names}, schema))


def _build_schema(dataset: Dataset, has_split_column: bool) -> Any:
    """Return one schema for all splits, as Hugging Face requires."""
    import pyarrow as pa

    fields = {"image": pa.struct({"bytes": pa.binary(), "path": pa.string()})}
    features: dict[str, Any] = {"image": {"_type": "Image"}}
    if dataset.classes:
        fields["label"] = pa.int64()
        features["label"] = {"names": dataset.classes, "_type": "ClassLabel"}
    if any(split.soft_labels is not None for split in dataset.splits.values()):
        fields["soft_labels"] = pa.list_(pa.float32())
    if has_split_column:
        fields["split"] = pa.string()
    metadata = {
        "huggingface": json.dumps({"info": {"features": features}}).encode(),
        "stillhouse": Manifest.from_dataset(dataset, "parquet").to_bytes(),
    }
    return pa.schema(fields, metadata)


def _iter_file_batches(path: Path, split: str | None) -> Iterator[RecordBatch]:
    import pyarrow.parquet as pq

    with open_decompressed(path) as stream:
        stream.seek(-len(_MAGIC), os.SEEK_END)
        if stream.read() != _MAGIC:
            raise EOFError("its footer is missing")
        # No read-ahead: Arrow's threads abort the process if they hold our stream at exit.
        parquet_file = pq.ParquetFile(
            stream, page_checksum_verification=True, buffer_size=2**20, pre_buffer=False
        )
        schema = parquet_file.schema_arrow
        image_column = _find_feature_column(schema, _IMAGE_COLUMNS, "Image", path)
        if image_column:
            layout = None
            label_column = _find_label_column(schema, image_column, path)
        else:
            layout = pixel_tables.parse_header(schema.names, path)
            label_column = None if layout.label_index is None else schema.names[layout.label_index]
        classes = _read_class_names(schema, label_column, path)

        row_count = 0
        for rows in _iter_arrow_batches(parquet_file, path):
            if layout:
                images, ids = _read_pixel_columns(rows, layout)
            else:
                images, ids = _read_image_column(rows[image_column], path)
            batch = RecordBatch(path, split, images, ids=ids, classes=classes)
            yield from _attach_labels(replace(batch, start_index=row_count), rows, label_column)
            row_count += len(rows)
        if row_count != parquet_file.metadata.num_rows:
            raise ValueError(f"it has {row_count:,} of {parquet_file.metadata.num_rows:,} rows")


def _iter_arrow_batches(parquet_file: Any, path: Path) -> Iterator[Any]:
    metadata = parquet_file.metadata
    group_indices = range(metadata.num_row_groups)
    byte_count = sum(metadata.row_group(index).total_byte_size for index in group_indices)
    cell_count = metadata.num_rows * len(parquet_file.schema_arrow.names)
    check_size_limits(path, max(byte_count, cell_count), metadata.num_rows)
    rows_within_limit = MAX_BATCH_BYTES * metadata.num_rows // max(byte_count, 1)
    batch_size = max(1, min(MAX_BATCH_RECORDS, rows_within_limit))
    # A batch stays within one row group, and so within one split of a file that we wrote.
    for index in group_indices:
        yield from parquet_file.iter_batches(batch_size, [index], use_threads=False)


def _read_features(schema: Any) -> dict[Any, Any]:
    """Return Hugging Face's description of each column."""
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
    return metadata.get("info", {}).get("features", {})


def _find_feature_column(
    schema: Any, usual_names: tuple[str, ...], feature_type: str, path: Path
) -> str | None:
    """Return the column with one of `usual_names`, or else the one of Hugging Face's type."""
    index = pixel_tables.find_column(schema.names, usual_names)
    if index is not None:
        return schema.names[index]
    features = _read_features(schema)
    typed_names = [
        name
        for name in schema.names
        if isinstance(features.get(name), dict) and features[name].get("_type") == feature_type
    ]
    if len(typed_names) > 1:
        raise StillhouseError(
            f"{path} has several {feature_type} columns: {', '.join(typed_names)}. "
            f"Name one {usual_names[0]}.",
            reason="ambiguous_column",
        )
    return typed_names[0] if typed_names else None


def _find_label_column(schema: Any, image_column: str, path: Path) -> str | None:
    label_column = _find_feature_column(schema, pixel_tables.LABEL_COLUMNS, "ClassLabel", path)
    known_names = {image_column, "soft_labels", *_IMAGE_COLUMNS, *pixel_tables.NON_LABEL_COLUMNS}
    unknown_names = set(schema.names) - known_names
    if label_column is None and unknown_names:
        raise pixel_tables.build_no_label_column_error(path, min(unknown_names))
    return label_column


def _read_class_names(schema: Any, label_column: str | None, path: Path) -> list[str] | None:
    metadata = schema.metadata or {}
    if b"stillhouse" in metadata:
        return parse_manifest(metadata[b"stillhouse"], path).classes
    names = _read_features(schema).get(label_column, {}).get("names")
    return [str(name) for name in names] if names else None


def _read_pixel_columns(
    rows: Any, layout: pixel_tables.ColumnLayout
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the images and their ids."""
    columns = [rows[index] for index in layout.pixel_indices]
    if any(column.null_count for column in columns):
        raise ValueError("some pixels are null")
    ids = None
    if layout.id_index is not None:
        ids = to_object_array([str(value) for value in rows[layout.id_index].to_pylist()])
    return pixel_tables.stack_pixel_columns(columns, layout.image_shape), ids


def _read_image_column(column: Any, path: Path) -> tuple[Any, np.ndarray | None]:
    """Return the images, as an array or as a list of encoded files, and their ids."""
    import pyarrow as pa

    ids = None
    if pa.types.is_struct(column.type):
        fields = dict(zip(column.type.names, column.flatten(), strict=True))
        column = fields["bytes"]
        if "path" in fields:
            ids = to_object_array(fields["path"].cast(pa.string()).to_pylist())
    if pa.types.is_nested(column.type):
        return _convert_list_column(column), ids
    if "binary" not in str(column.type) and not pa.types.is_null(column.type):
        raise StillhouseError(
            f"{path} has images of type {column.type}. Store their bytes.", reason="no_image_column"
        )
    error = ValueError("the file holds at most its path; write it with the images embedded")
    return [error if content is None else content for content in column.to_pylist()], ids


def _convert_list_column(column: Any) -> np.ndarray:
    """Return a column of lists, or of nested lists, of equal length as an array."""
    import pyarrow as pa

    shape = [len(column)]
    while pa.types.is_nested(column.type):
        lengths = column.value_lengths().unique().to_pylist()
        if len(lengths) != 1 or lengths[0] is None:
            raise ValueError("the lists in one column differ in length")
        shape.append(lengths[0])
        column = column.flatten()
    return pixel_tables.convert_arrow_column(column).reshape(shape).copy()


def _attach_labels(
    batch: RecordBatch, rows: Any, label_column: str | None
) -> Iterator[RecordBatch]:
    """Add the labels in `rows` to `batch`, and partition it by split and by having a label."""
    names = rows.schema.names
    if "soft_labels" in names and rows["soft_labels"].null_count < len(rows):
        soft_labels = _convert_list_column(rows["soft_labels"]).astype(np.float32)
        batch = replace(batch, soft_labels=soft_labels)
    if label_column is not None:
        values = rows[label_column].to_pylist()
        # An object array keeps the integer -1 distinct from a class named "-1".
        dtype = object if any(isinstance(value, str) for value in values) else None
        labels = np.array([_NO_LABEL if value is None else value for value in values], dtype)
        batch = replace(batch, labels=to_label_vector(labels, batch.path, allow_one_hot=False))

    split_index = pixel_tables.find_column(names, pixel_tables.SPLIT_COLUMNS)
    split_cells = None if split_index is None else rows[split_index].to_pylist()
    for split_batch in pixel_tables.partition_by_split(batch, split_cells):
        if split_batch.labels is not None and (split_batch.labels == _NO_LABEL).any():
            is_unlabelled = split_batch.labels == _NO_LABEL
            yield replace(split_batch.take(np.flatnonzero(is_unlabelled)), labels=None)
            split_batch = split_batch.take(np.flatnonzero(~is_unlabelled))
        if len(split_batch):
            yield split_batch
