"""The base class and helpers of the config sections.

Sections are standard dataclasses, so that training does not need pydantic. Their field names are
the keys of params.yaml, and must not be renamed.
"""

from collections.abc import Mapping
from dataclasses import field
from typing import Any, ClassVar

# A name that is safe in a path, a shell command and a DVC stage name.
NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9_-]{0,63}$"
MAX_IMAGE_SIDE = 8192  # pixels


class BaseConfig:
    """Makes pydantic reject unknown keys, infinity and NaN when it validates a subclass."""

    __pydantic_config__: ClassVar = {"extra": "forbid", "allow_inf_nan": False}


class InvalidFieldError(ValueError):
    """Raised by `__post_init__` for the field `key`, so that the report can give its line."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


def constrained_field(default: Any, **constraints: Any) -> Any:
    """Return a dataclass field with pydantic constraints: gt, ge, lt, le, pattern, min_length."""
    return field(default=default, metadata=constraints)


def check_image_size(size: str | int | tuple[int, int] | None) -> None:
    """Raise `ValueError` if a side of `size` is out of range. `"auto"` and None are valid."""
    if not isinstance(size, int | tuple):
        return
    sides = size if isinstance(size, tuple) else (size,)
    if not all(1 <= side <= MAX_IMAGE_SIDE for side in sides):
        raise ValueError(f"size must be from 1 to {MAX_IMAGE_SIDE} pixels per side")


def get_nested_value(config_dict: Any, dotted_key: str) -> Any:
    """Return the value at a key such as `teacher.augment.rotate`, or None if it is absent."""
    value = config_dict
    for key in dotted_key.split("."):
        if not isinstance(value, Mapping):
            return None
        value = value.get(key)
    return value
