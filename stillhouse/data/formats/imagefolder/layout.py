"""The split and class that each directory of an image tree stands for."""

import re
from pathlib import Path
from typing import NamedTuple

from stillhouse.data.codec.labels import make_numbered_classes
from stillhouse.data.codec.manifest import MANIFEST_FILENAME
from stillhouse.data.codec.split_names import SPLIT_ALIASES, infer_split
from stillhouse.data.codec.strings import sanitize_filename
from stillhouse.utils.errors import StillhouseError

Directory = tuple[str, ...]  # path components below the dataset's root
ImageTree = dict[Directory, list[str]]  # each directory's images, relative to the source's root
Subpaths = dict[Directory, Directory]  # each directory's components that are not yet interpreted

# Words for where files are stored, as opposed to what they show.
_STORAGE_WORD_PATTERN = re.compile(
    r"(all|img|image|jpe?g|png|photo|pic|picture|file|data|dataset|set|part|batch|shard|seg|raw|"
    r"folder|dir|of)s?"
)
_PREDICTION_WORD_PATTERN = re.compile(r"pred(ict(ions?)?)?|inference")
_SPLIT_OR_NUMBER_PATTERN = re.compile("|".join([*SPLIT_ALIASES, r"\d+"]))


class SplitAndClass(NamedTuple):
    split: str | None
    class_name: str | None


def find_wrapper(directories: set[Directory]) -> Directory:
    """Return the outer directories that only wrap the dataset, as archives add them."""
    wrapper: Directory = ()
    while len({directory[:1] for directory in directories}) == 1 and max(map(len, directories)) > 1:
        name = next(iter(directories))[0]
        directories = {directory[1:] for directory in directories}
        if name.lower() in SPLIT_ALIASES and not _has_split_directories(directories):
            break
        wrapper += (name,)
    return wrapper


def interpret_directories(
    directories: set[Directory], root: Path, is_export: bool
) -> dict[Directory, SplitAndClass]:
    """Return the split and class of each directory; either is None if its path gives none.

    Raises:
        StillhouseError: If a directory beside the split directories is not a split.
    """
    if is_export and not (root / MANIFEST_FILENAME).exists():  # the directory of one split
        return {path: SplitAndClass(None, _get_class_name(path)) for path in directories}
    if is_export and all(path and path[0] in SPLIT_ALIASES for path in directories):
        # SPLIT/CLASS, whatever the classes are called.
        return {
            path: SplitAndClass(SPLIT_ALIASES[path[0]], _get_class_name(path[1:]))
            for path in directories
        }
    if _has_split_directories(directories):
        return _interpret_split_directories(directories, root)
    if len(directories) == 1:  # a single directory only wraps its images
        return dict.fromkeys(directories, SplitAndClass(None, None))

    class_names = _find_class_names({path: path for path in directories})
    is_class_then_split = all(
        len(path) > 1 and path[-1].lower() in SPLIT_ALIASES for path in directories
    )
    return {
        path: SplitAndClass(SPLIT_ALIASES[path[-1].lower()] if is_class_then_split else None, name)
        for path, name in class_names.items()
    }


def _interpret_split_directories(
    directories: set[Directory], root: Path
) -> dict[Directory, SplitAndClass]:
    stray_names = {path[0] for path in directories if path and not _infer_name_split(path[0])}
    if stray_names:
        raise StillhouseError(
            f"{root / min(stray_names)} lies beside the split directories but is not one. Move it "
            "out of the source, or name it train, validation, test or unlabelled.",
            reason="stray_directory",
        )
    subpaths_by_split: dict[str | None, Subpaths] = {}
    for path in directories:
        split = _infer_name_split(path[0]) if path else None
        depth = 2 if _repeats_split_name(path, directories) else 1
        subpaths_by_split.setdefault(split, {})[path] = path[depth:]

    while True:  # remove a wrapper that every split has, as in train/images/CLASS
        nested = [subpaths for subpaths in subpaths_by_split.values() if any(subpaths.values())]
        if not nested or not all(map(_has_wrapper, nested)):
            break
        for subpaths in nested:
            subpaths.update({path: subpath[1:] for path, subpath in subpaths.items()})
    return {
        path: SplitAndClass(split, None if split == "unlabelled" else class_name)
        for split, subpaths in subpaths_by_split.items()
        for path, class_name in _find_class_names(subpaths).items()
    }


def _repeats_split_name(path: Directory, directories: set[Directory]) -> bool:
    """Return True for train/train/CLASS, but False for the class train/train beside train/bus."""
    if len(path) < 2 or path[0] != path[1]:
        return False
    if len(path) > 2:
        return True
    return not any(other[:1] == path[:1] and other[1:2] != path[:1] for other in directories)


def infer_directory_split(directory: Directory) -> str | None:
    """Return the innermost split in a path whose components are known not to be classes."""
    return next(filter(None, map(_infer_name_split, reversed(directory))), None)


def split_words(name: str) -> list[str]:
    """Return the lowercase alphabetic words of a snake_case, camelCase or spaced name."""
    snake_case_name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    return re.findall(r"[^\W\d_]+", snake_case_name)


def _is_storage_name(name: str) -> bool:
    words = split_words(name)
    return bool(words) and all(map(_STORAGE_WORD_PATTERN.fullmatch, words))


def _infer_name_split(name: str) -> str | None:
    split = infer_split(name)
    if split is None and any(map(_PREDICTION_WORD_PATTERN.fullmatch, split_words(name))):
        return "unlabelled"
    return split


def is_plain_split_name(name: str) -> bool:
    """Return whether `name` says no more than a split: True for train_images, not for test_tube."""
    if name.lower() in SPLIT_ALIASES:
        return True
    other_words = (word for word in split_words(name) if not _infer_name_split(word))
    return bool(_infer_name_split(name)) and all(map(_STORAGE_WORD_PATTERN.fullmatch, other_words))


def _has_split_directories(directories: set[Directory]) -> bool:
    """Return whether the top level consists of splits. A class may be named train or test_tube."""
    names = {path[0] for path in directories if path}
    plain_names = set(filter(is_plain_split_name, names))
    if names and plain_names == names:
        return True
    parent_names = {path[0] for path in directories if len(path) > 1}
    split_parent_names = {
        name for name in parent_names if _infer_name_split(name) not in (None, "unlabelled")
    }
    if split_parent_names & plain_names:
        return True
    splits = set(map(_infer_name_split, names))
    if split_parent_names and None not in splits:
        return True
    # Names that differ only in their split and shard number, such as pets-train-00, pets-test-0.
    remainders = {_SPLIT_OR_NUMBER_PATTERN.sub("", name.lower()) for name in names}
    return len(splits) > 1 and len(remainders) == 1


def _has_wrapper(subpaths: Subpaths) -> bool:
    first_levels = {subpath[:1] for subpath in subpaths.values()}
    second_levels = {subpath[:2] for subpath in subpaths.values()}
    return len(first_levels) == 1 and len(second_levels) > 1


def _find_class_names(subpaths: Subpaths) -> dict[Directory, str | None]:
    """Return the first component of each subpath, after any levels that only name storage."""
    while True:
        class_names = {path: _get_class_name(subpath) for path, subpath in subpaths.items()}
        names = set(filter(None, class_names.values()))
        if not names or not all(map(_is_storage_name, names)):
            return class_names
        # Classes may be called photos and pictures, if they differ by more than a number.
        is_last_level = max(map(len, subpaths.values())) == 1
        if is_last_level and len({tuple(split_words(name)) for name in names}) > 1:
            return class_names
        subpaths = {
            path: subpath[1:] if class_names[path] else subpath
            for path, subpath in subpaths.items()
        }


def _get_class_name(subpath: Directory) -> str | None:
    if not subpath or SPLIT_ALIASES.get(subpath[0].lower()) == "unlabelled":
        return None
    return subpath[0]


def make_class_directory_names(classes: list[str]) -> list[str]:
    """Return directory names that torchvision, which sorts them as strings, numbers as we do."""
    are_valid = all(
        sanitize_filename(name) == name and _get_class_name((name,)) for name in classes
    )
    are_distinct = len({name.lower() for name in classes}) == len(classes)
    if are_valid and are_distinct and sorted(classes) == classes:
        return classes
    digit_count = len(str(len(classes) - 1))
    numbers = [str(label).zfill(digit_count) for label in range(len(classes))]
    if classes == make_numbered_classes(len(classes)):
        return numbers
    return [
        f"{number}_{sanitize_filename(name)}" for number, name in zip(numbers, classes, strict=True)
    ]
