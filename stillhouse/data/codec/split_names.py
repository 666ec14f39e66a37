"""Mapping the split names that datasets use to train, validation, test and unlabelled."""

import re
from pathlib import Path

from stillhouse.utils.errors import StillhouseError

# An alias precedes its own prefixes, because regex alternations are built from the keys.
SPLIT_ALIASES = {
    "training": "train",
    "train": "train",
    "validation": "validation",
    "valid": "validation",
    "val": "validation",
    "dev": "validation",
    "testing": "test",
    "test": "test",
    "t10k": "test",
    "evaluation": "test",  # as in Hugging Face's rules
    "eval": "test",
    "unlabelled": "unlabelled",
    "unlabeled": "unlabelled",
    "not_labeled": "unlabelled",
    "no_label": "unlabelled",
}
_ALIAS_PATTERN = re.compile(rf"(?<![a-z])({'|'.join(SPLIT_ALIASES)})(?:set|data)?(?![a-z])")
_CAMEL_CASE_BOUNDARY_PATTERN = re.compile(r"(?<=[a-z])(?=[A-Z])")


def infer_split(name: str) -> str | None:
    """Return the split of the last alias that is a whole word of a filename or path, or None."""
    snake_case_name = _CAMEL_CASE_BOUNDARY_PATTERN.sub("_", name).lower()
    aliases = _ALIAS_PATTERN.findall(snake_case_name)
    return SPLIT_ALIASES[aliases[-1]] if aliases else None


def parse_split_name(path: Path, name: str) -> str:
    """Return the canonical form of a split name that is stored in the file at `path`.

    Raises:
        StillhouseError: If `name` is not in `SPLIT_ALIASES`.
    """
    alias = name.strip().lower()
    if alias not in SPLIT_ALIASES:
        raise StillhouseError(
            f"{path} has the unknown split {name!r}. Use train, validation, test or unlabelled.",
            reason="unknown_split",
        )
    return SPLIT_ALIASES[alias]
