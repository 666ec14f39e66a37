"""User-supplied strings, formatted for use in filenames, CSV cells and messages."""

import re
from collections.abc import Collection, Iterable
from itertools import islice

MAX_LISTED_FILES = 20  # in one message

_MAX_FILENAME_BYTES = 120
_UNSAFE_CHARACTER_PATTERN = re.compile(r"[^\w .,+()-]")
_RESERVED_NAME_PATTERN = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?|__macosx", re.IGNORECASE)
_FORMULA_PATTERN = re.compile(r"( *[=+\-@]|[\t\r]).", re.DOTALL)
_SIGNED_NUMBER_PATTERN = re.compile(r"[+-][\d.]+")


def sanitize_filename(name: str) -> str:
    """Return `name` as one path component that is valid and not hidden on every platform."""
    name = _UNSAFE_CHARACTER_PATTERN.sub("_", name)
    name = name.encode()[:_MAX_FILENAME_BYTES].decode(errors="ignore")
    name = name.strip(" .")
    if not name or _RESERVED_NAME_PATTERN.fullmatch(name):
        return f"_{name}"
    return name


def deduplicate_names(names: Iterable[str], ignore_case: bool = False) -> list[str]:
    """Return `names` in order, with the suffixes -2, -3, ... appended to repeated ones."""
    use_counts: dict[str, int] = {}
    unique_names = []
    for name in names:
        key = name.casefold() if ignore_case else name
        suffix = ""
        while key + suffix in use_counts:
            use_counts[key] += 1
            suffix = f"-{use_counts[key]}"
        use_counts[key + suffix] = 1
        unique_names.append(name + suffix)
    return unique_names


def format_truncated_list(items: Collection[object], max_items: int = 3) -> str:
    """Join the first `max_items` items and count the rest, as in "a, b, c and 4 more"."""
    text = ", ".join(map(str, islice(items, max_items)))
    if len(items) > max_items:
        return f"{text} and {len(items) - max_items:,} more"
    return text


def format_file_errors(errors_by_file: dict[str, str]) -> list[str]:
    """Return "FILE: ERROR" for the first `MAX_LISTED_FILES` files, and then "N more files"."""
    listed_errors = islice(errors_by_file.items(), MAX_LISTED_FILES)
    lines = [f"{file}: {message}" for file, message in listed_errors]
    if omitted_count := len(errors_by_file) - len(lines):
        lines.append(f"{omitted_count:,} more {'file' if omitted_count == 1 else 'files'}")
    return lines


def escape_csv_formula(value: str) -> str:
    """Prefix `value` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    if _FORMULA_PATTERN.match(value) and not _SIGNED_NUMBER_PATTERN.fullmatch(value):
        return f"'{value}"
    return value
