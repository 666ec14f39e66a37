"""Resolving a table's cell to an image file: by path, filename or stem, with either slash."""

import re
from functools import cached_property
from unicodedata import normalize
from urllib.parse import unquote

from stillhouse.data.codec.split_names import infer_split

# A regex alternation. Some of these cannot be decoded, and are listed so that their files are
# reported instead of ignored.
IMAGE_SUFFIXES = (
    r"png|jpe?g|jpe|jfif|bmp|gif|tiff?|webp|avif|p[bgpn]m|hei[cf]|hif|jp2|jxl|dng|cr[23]|nef|dcm"
)
IMAGE_SUFFIX_PATTERN = re.compile(rf"\.({IMAGE_SUFFIXES})$", re.IGNORECASE)
# Label Studio prepends 8 hexadecimal digits to the name of an upload, and drops these characters.
_UPLOAD_PATTERN = re.compile(r"(?:^|/)upload/(?:\d+/)?[0-9a-f]{8}-([^/]+)$")
_UPLOAD_DROPPED_PATTERN = re.compile(r"[^-\w.]")
_MAX_PATH_LENGTH = 4096
_NUMERIC_STEM_PATTERN = re.compile(r"0*(\d+)([.,]0+)?")


def get_stem(path: str) -> str:
    """Return the last component of `path` without its image suffix."""
    return IMAGE_SUFFIX_PATTERN.sub("", path.rpartition("/")[2])


def fold_name(name: str) -> str:
    """Return a key that is equal for names that differ only in case or Unicode form."""
    return normalize("NFC", name).casefold()


class ImagePathIndex:
    """A lookup of a source's relative image paths. Its tables are built on first use."""

    def __init__(self, paths: list[str]) -> None:
        self.paths = paths

    def find_matches(self, cell: str, table_path: str = "") -> list[str]:
        """Return the paths that a cell of the table at `table_path` may mean, ideally one."""
        if len(cell) > _MAX_PATH_LENGTH:
            return []
        cell = cell.replace("\\", "/")
        if cell.startswith(("/data/", "http")):  # a URL, as in Label Studio's exports
            cell = unquote(cell.rpartition("?d=")[2].partition("?")[0])
        key = _make_key(cell).lstrip("/")
        dropped_directory = ""
        while key and key not in self._paths_by_tail:
            dropped_directory, _, key = key.partition("/")
        matches = self._paths_by_tail.get(key, [])
        # The directories of another machine may be dropped, but test/1.jpg is not train/1.jpg.
        if dropped_directory and (
            dropped_directory in self._directory_names or infer_split(dropped_directory)
        ):
            matches = [path for path in matches if _make_key(path) == key]
        upload = None if matches else _UPLOAD_PATTERN.search(cell)
        if upload:
            matches = self._paths_by_upload_name.get(_make_upload_key(upload[1]), [])
        return matches if len(matches) < 2 else _narrow_matches(matches, cell, key, table_path)

    @cached_property
    def _paths_by_tail(self) -> dict[str, list[str]]:
        """The paths by each trailing part of their keys: a/b/c, b/c and c."""
        paths_by_tail: dict[str, list[str]] = {}
        for path in self.paths:
            tail = _make_key(path)
            while tail:
                paths_by_tail.setdefault(tail, []).append(path)
                tail = tail.partition("/")[2]
        return paths_by_tail

    @cached_property
    def _paths_by_upload_name(self) -> dict[str, list[str]]:
        paths_by_name: dict[str, list[str]] = {}
        for path in self.paths:
            paths_by_name.setdefault(_make_upload_key(path.rpartition("/")[2]), []).append(path)
        return paths_by_name

    @cached_property
    def _directory_names(self) -> set[str]:
        parents = {path.rpartition("/")[0] for path in self.paths}
        return {name for parent in parents for name in fold_name(parent).split("/")}


def _narrow_matches(matches: list[str], cell: str, key: str, table_path: str) -> list[str]:
    """Prefer the images in the table's directory, then in its split, then with the same suffix."""
    table_directory = table_path.rpartition("/")[0]
    key_beside_table = f"{fold_name(table_directory)}/{key}".lstrip("/")
    table_split = infer_split(table_path) or "train"
    filename = cell.rpartition("/")[2]
    for is_preferred in (
        lambda path: not table_directory or path.startswith(f"{table_directory}/"),
        lambda path: _make_key(path) == key_beside_table,
        lambda path: infer_split(path.rpartition("/")[0]) == table_split,
        lambda path: path.endswith(filename),
    ):
        matches = list(filter(is_preferred, matches)) or matches
    return matches


def _make_key(path: str) -> str:
    """Return `path` case-folded, without its suffix or the zero padding of a numeric stem.

    Spreadsheets and filesystems alter case, Unicode form and zeros: 007.JPG may be listed as 7.0.
    """
    directory, slash, stem = fold_name(IMAGE_SUFFIX_PATTERN.sub("", path)).rpartition("/")
    number = _NUMERIC_STEM_PATTERN.fullmatch(stem) if stem[:1].isdigit() else None
    return f"{directory}{slash}{number[1] if number else stem}"


def _make_upload_key(filename: str) -> str:
    underscored_name = normalize("NFC", filename).strip().replace(" ", "_")
    return _make_key(_UPLOAD_DROPPED_PATTERN.sub("", underscored_name))
