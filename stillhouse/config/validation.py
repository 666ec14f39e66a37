"""Parsing of YAML into a config dataclass, with errors that give the file, line and key.

YAML is read as DVC reads it: version 1.2, with ruamel.yaml. pydantic validates the values.
"""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import fields, is_dataclass
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, get_args, get_origin, get_type_hints

from pydantic import TypeAdapter, ValidationError
from pydantic_core import ErrorDetails
from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.constructor import DuplicateKeyError

from stillhouse.config.aliases import check_alias_expansion
from stillhouse.config.base import NAME_PATTERN, InvalidFieldError
from stillhouse.utils.errors import StillhouseError
from stillhouse.utils.urls import redact_urls

KeyPath = tuple[Any, ...]  # the mapping keys and list indices from the root to a value

NAME_RULE = "up to 64 of A-Z, a-z, 0-9, - and _, starting with a letter or digit"
MAX_FILE_BYTES = 1 << 20
MAX_VALUE_COUNT = 100_000
MAX_NESTING_DEPTH = 32

# A top-level key that is at least this similar to a known section is taken as a misspelling.
_MISSPELLING_SIMILARITY = 0.8
_MAX_DISPLAYED_VALUE_LENGTH = 80

# The text that follows "it must", by pydantic error type.
_REQUIREMENTS = {
    "int_type": "be an integer",
    "float_type": "be a number, without quotes",
    "bool_type": "be true or false",
    "string_type": "be a string (put it in quotes)",
    "tuple_type": "be a list in [brackets]",
    "missing": "have more items",
    "dict_type": "be a mapping (`key: value` lines), or {} for none",
    "dataclass_type": "be a mapping (`key: value` lines), or {} for the defaults",
}


class ValidationIssue(NamedTuple):
    key: KeyPath
    message: str


def read_config_text(path: Path) -> str:
    """Return the text of a UTF-8 file of at most `MAX_FILE_BYTES`, or raise `StillhouseError`."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise StillhouseError(
                f"{path} is over 1 MB, too large for a configuration file.",
                reason="config_too_large",
            )
        return path.read_text(encoding="utf-8")
    except OSError as error:
        raise StillhouseError(
            f"Cannot read {path}: {error.strerror}.", reason="unreadable_file"
        ) from None
    except UnicodeDecodeError:
        raise StillhouseError(
            f"{path} is not UTF-8 text. Save it as UTF-8.", reason="unreadable_file"
        ) from None


def parse_config[T](
    config_class: type[T],
    text: str,
    path: Path,
    *,
    find_issues: Callable[[T], Iterable[ValidationIssue]] = lambda config: (),
    allow_extra_sections: bool = False,
) -> T:
    """Parse and validate YAML text as an instance of `config_class`.

    Args:
        config_class: A dataclass derived from `BaseConfig`.
        text: The YAML document.
        path: The file's path, for error messages.
        find_issues: Additional checks, which run only on a config that is otherwise valid.
        allow_extra_sections: Ignore unknown top-level keys, unless they resemble a known one.

    Raises:
        StillhouseError: With one line for each invalid key.
    """
    config_dict = parse_yaml_mapping(text, path)
    if allow_extra_sections:
        config_dict = _drop_extra_sections(config_class, config_dict)

    issues = list(_find_non_json_values(config_dict, path))
    if not issues:
        config, issues = validate_config(config_class, config_dict)
        if config is not None:
            issues = list(find_issues(config))
            if not issues:
                return config

    document = YAML().load(text)  # the round-trip loader records line numbers
    lines = [f"{_format_location(path, document, key)}: {message}" for key, message in issues]
    raise StillhouseError("\n".join(lines), reason="invalid_config")


def validate_config[T](
    config_class: type[T], config_dict: dict
) -> tuple[T | None, list[ValidationIssue]]:
    """Return `(config, [])` if `config_dict` is valid, and `(None, issues)` otherwise."""
    try:
        # In JSON mode, strict validation accepts a list for a tuple and a dict for a dataclass.
        return _get_adapter(config_class).validate_json(json.dumps(config_dict), strict=True), []
    except ValidationError as error:
        return None, _collect_issues(error, config_class, config_dict)


_get_adapter: Callable[[Any], TypeAdapter] = cache(TypeAdapter)


def suggest_choice(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that names the choice closest to `word`, or else lists all choices."""
    choices = list(choices)
    matches = get_close_matches(word.lower(), choices, n=1)
    if matches:
        return f"Did you mean {matches[0]}?"
    return f"The choices are {', '.join(choices)}."


def parse_yaml_mapping(text: str, path: Path) -> dict:
    """Parse a YAML document whose root is a mapping, or raise `StillhouseError` about `path`."""
    check_alias_expansion(text, path)
    try:
        config_dict = YAML(typ="safe").load(text)
    except DuplicateKeyError as error:
        problem = str(error.problem).partition(" with value")[0].removeprefix("found ")
        line_number = error.problem_mark.line + 1
        raise StillhouseError(
            f"{path}, line {line_number}: {problem}. Remove one of the two.", reason="invalid_yaml"
        ) from None
    except (YAMLError, ValueError, TypeError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        location = f"{path}, line {mark.line + 1}" if mark else str(path)
        problem = getattr(error, "problem", None) or str(error).partition("\n")[0]
        raise StillhouseError(
            f"{location}: not valid YAML: {problem}. On that line and the one before, check the "
            "indentation, quotes and brackets, and look for tabs and no-break spaces.",
            reason="invalid_yaml",
        ) from None
    if not isinstance(config_dict, dict):
        raise StillhouseError(
            f"{path} contains no mapping (`key: value` lines). Restore it from an example.",
            reason="invalid_config",
        )
    return config_dict


def _drop_extra_sections(config_class: type, config_dict: dict) -> dict:
    """Keep the known sections and their likely misspellings, which validation then reports."""
    section_names = _list_valid_keys(config_class, ())
    return {
        key: value
        for key, value in config_dict.items()
        if get_close_matches(str(key).lower(), section_names, n=1, cutoff=_MISSPELLING_SIMILARITY)
    }


def _find_non_json_values(config_dict: dict, path: Path) -> Iterator[ValidationIssue]:
    """Yield the keys and values that JSON cannot represent, such as integer keys and dates."""
    # A breadth-first traversal: the loop appends to the list that it iterates over.
    nodes: list[tuple[KeyPath, Any]] = [((), config_dict)]
    for key_path, value in nodes:
        if len(nodes) > MAX_VALUE_COUNT or len(key_path) > MAX_NESTING_DEPTH:
            raise StillhouseError(
                f"{path} is too large or too deeply nested (the limits are "
                f"{MAX_VALUE_COUNT:,} values and {MAX_NESTING_DEPTH} levels).",
                reason="config_too_large",
            )
        if isinstance(value, dict):
            for key, item in value.items():
                if not isinstance(key, str):
                    message = "YAML does not read this key as a string. Put it in quotes."
                    yield ValidationIssue((*key_path, key), message)
                nodes.append(((*key_path, key), item))
        elif isinstance(value, list):
            nodes.extend(((*key_path, index), item) for index, item in enumerate(value))
        elif not isinstance(value, str | int | float | None):
            message = f"YAML reads this as {type(value).__name__}. Put it in quotes."
            yield ValidationIssue(key_path, message)


def _collect_issues(
    error: ValidationError, config_class: type, config_dict: dict
) -> list[ValidationIssue]:
    """Return one issue per key. pydantic reports one error per member of a union type."""
    messages: dict[KeyPath, str] = {}
    for details in error.errors():
        key_path, value = _resolve_error_location(config_dict, details["loc"])
        if details["type"] == "missing" and isinstance(value, dict):
            missing_key = str(details["loc"][-1])
            unknown_keys = value.keys() - set(_list_valid_keys(config_class, key_path))
            # A misspelling of the missing key is already reported as an unknown key.
            if not get_close_matches(missing_key, unknown_keys):
                messages[(*key_path, missing_key)] = "this key is missing. Add it."
        elif details["type"] in ("unexpected_keyword_argument", "extra_forbidden"):
            valid_keys = _list_valid_keys(config_class, key_path[:-1])
            messages[key_path] = f"unknown key. {suggest_choice(key_path[-1], valid_keys)}"
        elif details["type"] == "value_error":  # raised by a `__post_init__`
            cause = details["ctx"]["error"]
            if isinstance(cause, InvalidFieldError):
                key_path = (*key_path, cause.key)
            messages[key_path] = details["msg"].removeprefix("Value error, ").rstrip(".") + "."
        elif key_path in messages:  # another member of the same union
            previous_message = messages[key_path].removesuffix(".")
            messages[key_path] = f"{previous_message}, or {_describe_requirement(details)}."
        else:
            is_invalid_key = details["loc"][-1:] == ("[key]",)
            actual = _format_value(key_path[-1] if is_invalid_key else value)
            messages[key_path] = f"got {actual}, but it must {_describe_requirement(details)}."
    return [ValidationIssue(key_path, message) for key_path, message in messages.items()]


def _describe_requirement(details: ErrorDetails) -> str:
    """Return the violated constraint as a phrase that can follow "it must"."""
    if details.get("ctx", {}).get("pattern") == NAME_PATTERN:
        return f"be {NAME_RULE}"
    if details["type"] in _REQUIREMENTS:
        return _REQUIREMENTS[details["type"]]
    return details["msg"].partition(" should ")[2] or details["msg"]


def _format_value(value: Any) -> str:
    text = "no value" if value is None else json.dumps(value, ensure_ascii=False)
    text = redact_urls(text)  # before truncation, which could remove the @ that ends a password
    if len(text) <= _MAX_DISPLAYED_VALUE_LENGTH:
        return text
    return text[: _MAX_DISPLAYED_VALUE_LENGTH - 3] + "..."


def _resolve_error_location(config_dict: dict, location: KeyPath) -> tuple[KeyPath, Any]:
    """Return the elements of a pydantic `loc` that exist in `config_dict`, and the value there.

    The other elements are missing keys, or type names that pydantic inserts for unions.
    """
    key_path: KeyPath = ()
    value: Any = config_dict
    for key in location:
        if isinstance(value, dict | list):
            with suppress(LookupError, TypeError):
                value = value[key]
                key_path = (*key_path, key)
    return key_path, value


def _list_valid_keys(annotation: Any, key_path: KeyPath) -> list[str]:
    """Return the keys of the dataclass that is at `key_path` within the type `annotation`."""
    if is_dataclass(annotation):
        type_hints = get_type_hints(annotation)
        field_types = {
            field.metadata.get("alias", field.name): type_hints[field.name]
            for field in fields(annotation)
        }
        if not key_path:
            return list(field_types)
        return _list_valid_keys(field_types.get(key_path[0]), key_path[1:])
    # A container consumes one element of the path, and a union none.
    is_container = get_origin(annotation) in (dict, tuple, list)
    remaining_path = key_path[1:] if is_container else key_path
    return [
        key
        for type_argument in get_args(annotation)
        for key in _list_valid_keys(type_argument, remaining_path)
    ]


def _format_location(path: Path, document: Any, key_path: KeyPath) -> str:
    """Return "FILE, line N: DOTTED.KEY". For a missing key, N is the line of its parent."""
    if not key_path:
        return str(path)
    location = str(path)
    node = document
    with suppress(LookupError, AttributeError, TypeError):
        for key in key_path:
            line_number = node.lc.data[key][0] + 1
            node = node[key]
            location = f"{path}, line {line_number}"
    keys = [key if key.isprintable() else ascii(key) for key in map(str, key_path)]
    return f"{location}: {'.'.join(keys)}"
