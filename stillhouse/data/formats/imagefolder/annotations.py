"""Reading the files beside the images. Each file that names images is used, or is refused.

The options `table`, `column` and `pattern` choose the source of the labels. The other files are
then read only for splits, so that no choice of labels moves test images into training.
"""

import math
import re
from collections import Counter
from functools import cache
from pathlib import Path

from stillhouse.data.codec.records import SourceFiles
from stillhouse.data.codec.streams import open_decompressed, read_header
from stillhouse.data.codec.strings import format_truncated_list
from stillhouse.data.codec.text_tables import decode_preview
from stillhouse.data.formats.imagefolder import layout
from stillhouse.data.formats.imagefolder.label_tables import (
    TableAnnotations,
    interpret_table,
    list_named_splits,
)
from stillhouse.data.formats.imagefolder.path_index import IMAGE_SUFFIXES, ImagePathIndex, get_stem
from stillhouse.data.formats.imagefolder.table_files import TABLE_SUFFIX_PATTERN, Table, read_tables
from stillhouse.utils.errors import StillhouseError

_SUBMISSION_PATTERN = re.compile(r"submission|sample_?sub", re.IGNORECASE)  # placeholder labels
# Documents, code, checksum lists and archives name images without annotating them.
_NON_ANNOTATION_PATTERN = re.compile(
    r"(^|/)(readme|licen[sc]e|attribution|changelog|citation|checksum|md5|sha\d|~\$)[^/]*$|"
    r"\.(md|rst|html?|pdf|py|ipynb|sh|dvc|md5|sha\d+|torrent|zip|tar(\.\w+)?|tgz|7z|rar)$",
    re.IGNORECASE,
)
_UNSUPPORTED_WORKBOOK_PATTERN = re.compile(r"\.(xls|xlsb|ods|numbers)$", re.IGNORECASE)
_FREE_FORM_PATTERN = re.compile(r"\.(txt|json)$", re.IGNORECASE)  # often not a table at all
_SIDECAR_SUFFIXES = (".json", ".xml", ".txt")
_SPLIT_FILE_WORDS = {"list", "id", "ids", "idx", "indices", "names", "labels", "annotations"}
# The first columns of the output of `stillhouse predict` and of reports/images.csv.
_OWN_OUTPUT_HEADERS = (["id", "class", "confidence"], ["file", "split", "label", "answer", "doubt"])
_IMAGE_MENTION_PATTERN = re.compile(rf"\.({IMAGE_SUFFIXES})", re.IGNORECASE)
_SCAN_BYTES = 2**22
_MAX_SCANS_PER_SUFFIX = 20


def is_companion_table(path: Path, image_index: ImagePathIndex) -> bool:
    """Return whether a CSV or Parquet file describes the indexed images, and so has no pixels."""
    if _SUBMISSION_PATTERN.search(path.name):
        return True
    header = read_header(path)
    if header.startswith(b"PAR1"):
        return bool(read_tables(path, lambda cell: _is_image_name(cell, image_index)))
    words = set(re.split(r"[\s,;|\"/\\]", decode_preview(header)))
    return any(_is_image_name(word, image_index) for word in words)


def _is_image_name(word: str, image_index: ImagePathIndex) -> bool:
    """Return whether `word` names an image. A bare number never does, even if 1.jpg exists."""
    return bool(word.strip("0123456789.,")) and bool(image_index.find_matches(word))


class AnnotationReader:
    """Reads the label tables and split lists among `source.other_paths`.

    Args:
        directory_splits: The split that its directory gives each image, or None.
        directory_classes: The class of each image in a class directory; empty if an option or
            `.cls` files override the directories.
        has_explicit_labels: Whether a pattern or `.cls` files have supplied the labels.
    """

    def __init__(
        self,
        source: SourceFiles,
        directory_splits: dict[str, str | None],
        directory_classes: dict[str, str],
        has_explicit_labels: bool,
    ) -> None:
        self._source = source
        self._index = ImagePathIndex(list(directory_splits))
        self._directory_splits = directory_splits
        self._directory_split_names = set(filter(None, directory_splits.values()))
        self._directory_classes = directory_classes
        self._has_explicit_labels = has_explicit_labels
        self._ignored_paths: set[str] = set()

    def read_annotations(self) -> list[TableAnnotations]:
        """Return the tables that give labels or splits, and remove them from the source's list.

        Raises:
            StillhouseError: If a file names the images, or is named as a split file, but cannot
                be used; or if the options select no usable table.
        """
        options = self._source.options
        if options.table == "none" and options.column is None:
            return []
        sidecars, candidates = self._list_candidates()
        table_paths = [path for path in candidates if TABLE_SUFFIX_PATTERN.search(path)]
        if options.table is None:
            tables = self._read_files(table_paths, read_labels=not self._has_explicit_labels)
        else:
            tables = self._read_chosen_tables(options.table, table_paths)
        if options.column is not None and not any(table.labels for table in tables):
            titles = [title for table in tables for title in table.unused_columns]
            raise StillhouseError(
                f"No table in {self._source.root} names its images and has labels in a column "
                f"{options.column!r}. Tables: {format_truncated_list(table_paths, 10) or 'none'}. "
                f"Columns: {format_truncated_list(dict.fromkeys(titles), 20) or 'none'}.",
                reason="column_not_found",
            )
        self._check_all_used(tables, candidates, sidecars)

        tables = [table for table in tables if table.labels or table.splits]
        used_paths = {table.path for table in tables} | self._ignored_paths
        other_paths = self._source.other_paths
        other_paths[:] = [path for path in other_paths if path not in used_paths]
        return tables

    def _list_candidates(self) -> tuple[list[str], list[str]]:
        """Return the files that each belong to one image, and the other possible annotations."""
        paths = [
            path
            for path in self._source.other_paths
            if not _NON_ANNOTATION_PATTERN.search(path)
            and not _SUBMISSION_PATTERN.search(path.rpartition("/")[2])
        ]
        image_stems = set(map(get_stem, self._index.paths)) if paths else set()
        sidecars = [path for path in paths if get_stem(path.rpartition(".")[0]) in image_stems]
        # A single CSV file that shares a stem with one of several images is a table.
        if len(sidecars) == 1 and len(image_stems) > 1 and sidecars[0].endswith(".csv"):
            sidecars = []
        sidecar_set = set(sidecars)
        return sidecars, [path for path in paths if path not in sidecar_set]

    def _read_chosen_tables(self, pattern: str, table_paths: list[str]) -> list[TableAnnotations]:
        root = self._source.root
        chosen_paths = [
            path
            for path in self._source.other_paths
            if path == pattern or Path(path).match(pattern)
        ]
        if not chosen_paths:
            raise StillhouseError(
                f"{root} has no table {pattern}. Specify its path inside the source. "
                f"Tables: {format_truncated_list(table_paths, 10) or 'none'}.",
                reason="table_not_found",
            )
        tables = self._read_files(chosen_paths, read_labels=True, is_chosen=True)
        is_usable = any(table.labels or table.splits for table in tables)
        if not is_usable and self._source.options.column is None:
            causes = [_describe_unused_table(table) for table in tables]
            raise StillhouseError(
                f"{root / chosen_paths[0]} "
                f"{causes[0] if causes else 'is not a table with a column of these images'}.",
                reason="unused_annotation_file",
            )

        assigned_paths = {path for table in tables for path in table.splits}
        if assigned_paths.issuperset(self._index.paths):
            return tables
        other_paths = [path for path in table_paths if path not in chosen_paths]
        other_tables = self._read_files(other_paths, read_labels=False)
        for table in other_tables:
            table.splits = {
                p: split for p, split in table.splits.items() if p not in assigned_paths
            }
        return tables + other_tables

    def _read_files(
        self, paths: list[str], read_labels: bool, is_chosen: bool = False
    ) -> list[TableAnnotations]:
        is_image = cache(lambda cell: bool(self._index.find_matches(cell)))
        annotations = []
        for path in paths:
            try:
                tables = read_tables(self._source.root / path, is_image)
            except StillhouseError:
                if is_chosen or self._must_be_readable(path, read_labels):
                    raise
                continue
            for table in tables:
                if not is_chosen and _is_own_output(table):
                    self._source.notes.append(f"Ignored {path}: it holds a model's predictions.")
                    self._ignored_paths.add(path)
                elif is_chosen or not self._is_numbered_list(table):
                    annotations.append(self._interpret(path, table, read_labels))
        return annotations

    def _must_be_readable(self, path: str, read_labels: bool) -> bool:
        """Return whether a file that failed to parse may hold labels or splits that are needed."""
        if self._is_split_file(path):
            return True
        is_relevant = not _FREE_FORM_PATTERN.search(path) or any(self._scan_file(path))
        return is_relevant and (read_labels or "test" in self._read_preview(path).lower())

    def _is_numbered_list(self, table: Table) -> bool:
        """Return True for a list of classes or epochs, whose numbers match 1.jpg by accident."""
        row_count = len(table.image_cells)
        if not table.columns or 2 * row_count > len(self._index.paths):
            return False
        is_numbered = table.image_cells in (
            [str(number) for number in range(start, start + row_count)] for start in (0, 1)
        )
        return is_numbered and all(len(set(cells)) == row_count for cells in table.columns.values())

    def _interpret(self, path: str, table: Table, read_labels: bool) -> TableAnnotations:
        image_paths = []
        for cell in table.image_cells:
            matches = self._index.find_matches(cell, path)
            if len(matches) > 1:
                raise StillhouseError(
                    f"{self._source.root / path} names {cell}, which may be "
                    f"{format_truncated_list(matches)}. Write the images' directories and suffixes "
                    "into the table, or ignore all tables and their splits with `--table none`.",
                    reason="ambiguous_image_name",
                )
            image_paths.append(matches[0] if matches else None)
        return interpret_table(
            self._source.root,
            path,
            table,
            image_paths,
            directory_classes=self._directory_classes,
            column_option=self._source.options.column,
            read_labels=read_labels,
            directory_split_names=self._directory_split_names,
        )

    def _check_all_used(
        self, tables: list[TableAnnotations], candidates: list[str], sidecars: list[str]
    ) -> None:
        options = self._source.options
        has_chosen_labels = self._has_explicit_labels or bool(options.table or options.column)
        label_paths = list(dict.fromkeys(table.path for table in tables if table.labels))
        split_causes = self._find_unused_split_files(tables, candidates)
        causes = dict(split_causes)
        if not has_chosen_labels:
            causes = self._find_unused_label_files(tables, candidates, sidecars) | split_causes
        if not causes:
            return

        paths = sorted(causes, key=lambda path: path not in split_causes)
        lines = "".join(f"\n  {path} {causes[path]}." for path in paths[:5])
        if len(paths) > 5:
            lines += f"\n  There are {len(paths) - 5:,} more."
        if label_paths and not split_causes:
            pattern = label_paths[0] if len(label_paths) == 1 else "PATTERN"
            option = f"`--table {pattern}` takes labels only from {', '.join(label_paths[:5])}"
        else:
            option = "`--table none` ignores all such files, with any labels and splits in them"
        raise StillhouseError(
            f"{self._source.root} has files about its images that cannot be used:{lines}\n"
            "Convert each to a CSV table with the columns file, label and (optionally) split, or "
            f"move it out of the source. Alternatively, {option} (also `table=` or `data.table`).",
            reason="unused_annotation_file",
        )

    def _find_unused_split_files(
        self, tables: list[TableAnnotations], candidates: list[str]
    ) -> dict[str, str]:
        """Return the cause for each file whose split may otherwise end up in training."""
        held_out_splits = {split for table in tables for split in table.splits.values()}
        held_out_splits = (held_out_splits | self._directory_split_names) & {"validation", "test"}
        if "test" in held_out_splits:
            return {}
        assigned_paths = {path for table in tables for path in table.splits}
        is_fully_assigned = assigned_paths.issuperset(self._index.paths)
        used_paths = {table.path for table in tables if table.splits or table.labels}
        causes = {}
        for path in candidates:
            if path in used_paths or path in self._ignored_paths or not self._is_split_file(path):
                continue
            named_splits = list_named_splits(path.rpartition("/")[2])
            if named_splits and "test" not in named_splits and held_out_splits:
                continue
            if named_splits == {"test"} and is_fully_assigned:
                continue  # Kaggle's test.csv, without the test images
            causes[path] = "is named as a split file, but assigns no image to a split by name"

        unassigned_paths = self._directory_splits.keys() - assigned_paths
        if not held_out_splits and any(not self._directory_splits[p] for p in unassigned_paths):
            for table in tables:
                if "train" in table.splits.values() and not table.label_column:
                    causes[table.path] = "lists training images, but the others have no split"
        return causes

    def _is_split_file(self, path: str) -> bool:
        """Return True for test.txt, val_ids.npy or splits.json, but not for train_log.txt."""
        stem = path.rpartition("/")[2].partition(".")[0]
        words = [word for word in layout.split_words(stem) if word not in _SPLIT_FILE_WORDS]
        is_named = "split" in words or "splits" in words
        is_named = is_named or layout.is_plain_split_name("_".join(words))
        return is_named and bool(self._read_preview(path).strip())

    def _find_unused_label_files(
        self, tables: list[TableAnnotations], candidates: list[str], sidecars: list[str]
    ) -> dict[str, str]:
        """Return the cause for each file that may hold labels which were not read."""
        has_table_labels = any(table.labels for table in tables)
        causes = {}
        for table in tables:
            splits = set(table.splits.values())
            if table.labels or table.holds_boxes:
                continue
            if splits and splits <= {"test", "unlabelled"}:
                continue  # Kaggle's test.csv has features, but no labels
            is_plain_list = not table.unused_columns and (
                splits
                or list_named_splits(table.path.rpartition("/")[2]) == {"train", "validation"}
                or table.listed_paths.issuperset(self._index.paths)
            )
            if not is_plain_list:
                causes[table.path] = _describe_unused_table(table)

        read_paths = {table.path for table in tables} | self._ignored_paths
        scan_counts: Counter[str] = Counter()
        for path in candidates:
            if path in read_paths:
                continue
            suffix = Path(path).suffix.lower()
            scan_counts[suffix] += 1
            exceeds_scan_limit = scan_counts[suffix] > _MAX_SCANS_PER_SUFFIX
            if exceeds_scan_limit and not TABLE_SUFFIX_PATTERN.search(path):
                continue
            names_these_images, names_any_images = self._scan_file(path)
            if names_these_images:
                causes[path] = "names the images, in a format that Stillhouse does not read"
            elif _UNSUPPORTED_WORKBOOK_PATTERN.search(path):
                causes[path] = "is a workbook in a format other than .xlsx"
            elif names_any_images and not has_table_labels:
                causes[path] = "names image files, but none could be matched to the source's"

        sidecars = [path for path in sidecars if path.lower().endswith(_SIDECAR_SUFFIXES)]
        if sidecars and not has_table_labels and 4 * len(sidecars) >= len(self._index.paths):
            causes[sidecars[0]] = f"is one of {len(sidecars):,} annotation files for single images"
        return causes

    def _scan_file(self, path: str) -> tuple[bool, bool]:
        """Return whether a file names several of the source's images, and several of any origin."""
        min_count = max(2, min(10, math.ceil(len(self._index.paths) / 2)))
        preview = self._read_preview(path)
        matches: set[str] = set()
        for word in set(re.findall(r"[\w.-]{2,255}", preview)):
            if len(matches) < min_count and _is_image_name(word, self._index):
                matches.add(word)
        return len(matches) >= min_count, len(_IMAGE_MENTION_PATTERN.findall(preview)) >= min_count

    def _read_preview(self, path: str) -> str:
        if not (self._source.root / path).is_file():  # a broken link
            return ""
        with open_decompressed(self._source.root / path) as stream:
            return decode_preview(stream.read(_SCAN_BYTES))


def _is_own_output(table: Table) -> bool:
    titles = [title.lower() for title in table.header]
    return any(titles[: len(header)] == header for header in _OWN_OUTPUT_HEADERS)


def _describe_unused_table(table: TableAnnotations) -> str:
    if table.empty_columns:
        return f"names the images, but its column {table.empty_columns[0]!r} holds no labels"
    if not table.unused_columns:
        return "lists images, but gives them neither labels nor a split"
    return (
        f"names the images, but none of its columns ({format_truncated_list(table.unused_columns)})"
        " looks like class labels; if one is, choose it with `--column`"
    )
