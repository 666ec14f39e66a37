"""Excluding the image files that derive from others: segmentation masks, thumbnails and copies."""

import re
from collections import Counter
from functools import cache
from pathlib import Path

from PIL import Image

from stillhouse.data.codec.records import SourceFiles
from stillhouse.data.codec.split_names import SPLIT_ALIASES
from stillhouse.data.codec.strings import format_truncated_list
from stillhouse.data.formats.imagefolder.layout import (
    Directory,
    ImageTree,
    infer_directory_split,
    split_words,
)
from stillhouse.data.formats.imagefolder.path_index import get_stem
from stillhouse.utils.errors import StillhouseError
from stillhouse.utils.hashing import compute_sha256

# Directory names that mark derived images if they are siblings of a directory named images.
_DERIVED_DIRECTORY_PATTERN = re.compile(
    r"(mask|annotation|segmentation|thumbnail|thumb)s?", re.IGNORECASE
)
_MASK_WORD_PATTERN = re.compile(r"(mask|annotation|segmentation|trimap|label|gt|truth)s?")
_MASK_FILENAME_WORDS = ("mask", "seg", "segmentation", "gt")
_MASK_FILENAME_PATTERN = re.compile(
    rf"[ _.-]({'|'.join(_MASK_FILENAME_WORDS)})(_\d+)?(?=\.\w+$)", re.IGNORECASE
)
_COPY_WORDS = {"copy", "copies", "backup", "bak", "resized", "thumbs", "thumbnails"}
_LOSSLESS_SUFFIXES = (".png", ".bmp", ".gif", ".tif", ".tiff")
_MAX_MASK_COLORS = 8
_MAX_MASK_PIXELS = 2**25


def exclude_derived_images(source: SourceFiles, root: Path, tree: ImageTree) -> ImageTree:
    """Return `tree` without masks and copies, which are reported in `source.notes`.

    Raises:
        StillhouseError: If directories repeat each other and none is clearly the original.
    """
    for description, find_paths in (
        ("masks or thumbnails", _find_masks),
        ("copies of other images", _find_named_copies),
        ("copies of other images", _find_identical_copies),
    ):
        excluded_paths = find_paths(source.root, tree)
        if not 0 < len(excluded_paths) < sum(map(len, tree.values())):
            continue
        examples = format_truncated_list(sorted(excluded_paths))
        source.notes.append(f"Ignored as {description}: {examples}.")
        remaining = {
            directory: [path for path in paths if path not in excluded_paths]
            for directory, paths in tree.items()
        }
        tree = {directory: paths for directory, paths in remaining.items() if paths}
    _check_no_nested_repeat(root, tree)
    return tree


def _find_masks(source_root: Path, tree: ImageTree) -> set[str]:
    image_parents = {
        directory[:depth]
        for directory in tree
        for depth, name in enumerate(directory)
        if name.lower() == "images"
    }
    masks = set()
    for directory, paths in tree.items():
        is_beside_images = any(
            _DERIVED_DIRECTORY_PATTERN.fullmatch(name) and directory[:depth] in image_parents
            for depth, name in enumerate(directory)
        )
        # A class may be called mask, so elsewhere the pixels have to confirm the name.
        has_mask_name = any(map(_MASK_WORD_PATTERN.fullmatch, split_words("/".join(directory))))
        if is_beside_images or (has_mask_name and _holds_masks(source_root, directory, tree)):
            masks.update(paths)
        else:
            masks.update(_find_masks_beside_their_images(source_root, paths))
    return masks


def _holds_masks(source_root: Path, directory: Directory, tree: ImageTree) -> bool:
    if not all(_has_few_colors(source_root / path) for path in tree[directory][:3]):
        return False
    # Line drawings have few colors too, but then so do all the images.
    return not all(_has_few_colors(source_root / paths[0]) for paths in tree.values())


def _find_masks_beside_their_images(source_root: Path, paths: list[str]) -> set[str]:
    """Return each x_mask.png beside an image x, and each x.png of few colors beside an x.jpg."""
    stems = {path.rpartition(".")[0] for path in paths}
    all_paths = "/".join(paths).lower()
    if len(stems) == len(paths) and not any(word in all_paths for word in _MASK_FILENAME_WORDS):
        return set()  # the usual case, without a regular expression for each file
    paths_by_stem: dict[str, list[str]] = {}
    for path in paths:
        paths_by_stem.setdefault(path.rpartition(".")[0], []).append(path)
    masks = set()
    for path in paths:
        image_path, has_mask_name = _MASK_FILENAME_PATTERN.subn("", path)
        stem = image_path.rpartition(".")[0]
        if has_mask_name and stem in paths_by_stem:
            masks.add(path)
    for stem, same_stem_paths in paths_by_stem.items():
        if stem and len(same_stem_paths) > 1:
            mask_paths = [path for path in same_stem_paths if _has_few_colors(source_root / path)]
            if len(mask_paths) < len(same_stem_paths):
                masks.update(mask_paths)
    return masks


def _has_few_colors(path: Path) -> bool:
    if path.suffix.lower() not in _LOSSLESS_SUFFIXES:
        return False
    try:
        with Image.open(path, formats=("PNG", "BMP", "GIF", "TIFF")) as image:
            if image.width * image.height > _MAX_MASK_PIXELS:
                return False
            return image.getcolors(_MAX_MASK_COLORS) is not None
    except Exception:  # an unreadable file is reported when the images are decoded
        return False


def _find_named_copies(_: Path, tree: ImageTree) -> set[str]:
    """Return the images of directories such as `backup` whose stems all occur elsewhere."""
    candidates = {path for path in tree if not _COPY_WORDS.isdisjoint(split_words("/".join(path)))}
    if not candidates:
        return set()
    original_stems = {
        get_stem(path) for directory in tree.keys() - candidates for path in tree[directory]
    }
    copies = set()
    for directory in candidates:
        stems = set(map(get_stem, tree[directory]))
        # Classes number their files alike, so 1.jpg elsewhere is no evidence.
        if stems <= original_stems and not all(map(str.isdigit, stems)):
            copies.update(tree[directory])
    return copies


def _find_identical_copies(source_root: Path, tree: ImageTree) -> set[str]:
    """Return the images of each directory that only repeats files elsewhere in its split."""
    originals_by_directory = _find_redundant_directories(source_root, tree)

    def rank_as_copy(directory: Directory) -> tuple[bool, int, int, Directory]:
        has_copy_name = not _COPY_WORDS.isdisjoint(split_words("/".join(directory)))
        spanned_count = len(set(map(frozenset, originals_by_directory[directory])))
        return has_copy_name, spanned_count, len(directory), directory

    copies: set[Directory] = set()
    for directory in sorted(originals_by_directory, key=rank_as_copy, reverse=True):
        originals = [others - copies for others in originals_by_directory[directory]]
        if not all(originals):
            continue  # it holds the last remaining instance of some image
        has_copy_name, spanned_count, _, _ = rank_as_copy(directory)
        original = min(originals[0])
        if has_copy_name or spanned_count > 1 or original[-1:] == directory[-1:]:
            copies.add(directory)
        elif len(tree[directory]) > 1:
            raise StillhouseError(
                f"Every image in {(source_root / tree[directory][0]).parent} is a copy of one in "
                f"{(source_root / tree[original][0]).parent}. Remove one of the two directories.",
                reason="duplicate_directory",
            )
    return {path for directory in copies for path in tree[directory]}


def _find_redundant_directories(
    source_root: Path, tree: ImageTree
) -> dict[Directory, list[set[Directory]]]:
    """Map each directory that has only duplicates to the other directories of each of its files.

    Duplicates have the same split, filename and content. Copies across splits are left to the
    duplicate detection of `prepare`.
    """
    filename_counts = Counter(path.rpartition("/")[2] for paths in tree.values() for path in paths)
    if all(filename_counts[paths[0].rpartition("/")[2]] == 1 for paths in tree.values()):
        return {}
    splits = {directory: infer_directory_split(directory) for directory in tree}
    files_by_name: dict[tuple[str | None, str], list[tuple[Directory, str]]] = {}
    for directory, paths in tree.items():
        for path in paths:
            key = (splits[directory], path.rpartition("/")[2])
            files_by_name.setdefault(key, []).append((directory, path))

    @cache
    def group_by_content(key: tuple[str | None, str]) -> dict[Directory, set[Directory]]:
        if len(files_by_name[key]) < 2:
            return {}
        groups: dict[str, set[Directory]] = {}
        for directory, path in files_by_name[key]:
            try:
                groups.setdefault(compute_sha256(source_root / path), set()).add(directory)
            except OSError:  # reported when the images are decoded
                continue
        return {directory: group for group in groups.values() for directory in group}

    redundant = {}
    for directory, paths in tree.items():
        duplicate_directories = []
        for path in paths:  # usually ends at the first file
            groups = group_by_content((splits[directory], path.rpartition("/")[2]))
            others = groups.get(directory, set()) - {directory}
            if not others:
                break
            duplicate_directories.append(others)
        else:
            redundant[directory] = duplicate_directories
    return redundant


def _check_no_nested_repeat(root: Path, tree: ImageTree) -> None:
    """Refuse a directory with the same subdirectories as lie beside it, but different images."""
    children: dict[Directory, set[str]] = {}
    for directory in tree:
        for depth, name in enumerate(directory):
            children.setdefault(directory[:depth], set()).add(name)
    for directory, names in sorted(children.items()):
        if directory and len(names) > 1 and names == children[directory[:-1]] - {directory[-1]}:
            raise StillhouseError(
                f"{root.joinpath(*directory)} repeats the directories beside it, but its images "
                "are not the same. Merge them, or specify the directory that you mean.",
                reason="duplicate_directory",
            )


def check_no_parallel_trees(root: Path, tree: ImageTree) -> None:
    """Refuse top-level directories such as color/CLASS/x and grayscale/CLASS/x as classes."""
    contents: dict[str, set[tuple[Directory, str]]] = {}
    for directory, paths in tree.items():
        if len(directory) < 2 or infer_directory_split(directory[:1]):
            continue
        if directory[-1].lower() not in SPLIT_ALIASES:
            files = ((directory[1:], get_stem(path)) for path in paths)
            contents.setdefault(directory[0], set()).update(files)
    name_by_content: dict[frozenset[tuple[Directory, str]], str] = {}
    for name, content in contents.items():
        first_name = name_by_content.setdefault(frozenset(content), name)
        if first_name != name and len({subpath for subpath, _ in content}) > 1:
            raise StillhouseError(
                f"{root / first_name} and {root / name} have the same subdirectories and file "
                "names, so they seem to be copies, not classes. Specify one of them as the source; "
                "if they are classes, use `--pattern '([^/]+)/[^/]+/[^/]+$'`.",
                reason="duplicate_directory",
            )
