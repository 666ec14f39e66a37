"""Edits to params.yaml, such as `--set KEY=VALUE`, that preserve its comments and layout."""

import io
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.comments import CommentedMap
from ruamel.yaml.representer import RoundTripRepresenter

from stillhouse.config.aliases import check_alias_expansion
from stillhouse.config.base import get_nested_value
from stillhouse.config.loading import load_config, parse_pipeline_config
from stillhouse.config.schema import PipelineConfig
from stillhouse.config.validation import read_config_text, suggest_choice
from stillhouse.utils import paths
from stillhouse.utils.errors import StillhouseError
from stillhouse.utils.transaction import FileTransaction
from stillhouse.utils.urls import strip_credentials

# Sections that map names to entries. Setting an entry to null removes it.
_COLLECTION_SECTIONS = ("students", "convert", "task_options")
# Sections that an override may add to a file that lacks them.
_ADDABLE_SECTIONS = ("task_options",)

# Accepts `KEY=VALUE`, `KEY: VALUE` and `--set 'KEY=VALUE'`, so that advice from an error message
# or the manual can be pasted into the form of Prefect's UI.
_OVERRIDE_PATTERN = re.compile(
    r"(?:--set[ =]+(['\"])?)?(?P<key>[^\s=:]+)\s*(?:=|:\s)\s*(?P<value>\S.*?)(?(1)\1)", re.DOTALL
)
# A top-level key, with the comment lines and blank lines above it.
_SECTION_HEADER_PATTERN = re.compile(r"^(?P<comments>(?:#.*\n|\n)*)(?P<key>\w+:)", re.MULTILINE)


def apply_overrides(overrides: Sequence[str], transaction: FileTransaction) -> PipelineConfig:
    """Write `KEY=VALUE` overrides to params.yaml, and return the resulting config.

    Integer temperatures are rewritten as floats, even without overrides.

    Raises:
        StillhouseError: If an override or the result is invalid. The file is then unchanged.
    """
    if not overrides:
        config = load_config()
        if not _has_integer_temperature(load_yaml(read_config_text(paths.PARAMS_FILE))):
            return config

    original_text = read_config_text(paths.PARAMS_FILE)
    try:
        edited_text = merge_into_yaml(original_text, map(parse_override, overrides))
    except YAMLError:
        load_config()  # raises an error with the line number
        raise
    try:
        _check_added_keys(load_yaml(original_text) or {}, load_yaml(edited_text))
        config = parse_pipeline_config(edited_text)
    except StillhouseError as error:
        raise error.with_message(f"{error}\n{paths.PARAMS_FILE} was left as it was.") from None

    transaction.write(paths.PARAMS_FILE, edited_text)
    for override in map(strip_credentials, overrides):
        transaction.add_message(f"Wrote {override} to {paths.PARAMS_FILE}. Later runs use it too.")
    return config


def parse_override(override: str) -> dict[str, Any]:
    """Convert `teacher.epochs=8` to `{"teacher": {"epochs": 8}}`. The value is parsed as YAML."""
    public_override = strip_credentials(override)
    match = _OVERRIDE_PATTERN.fullmatch(override.strip().strip("`"))
    if not match or "" in match["key"].split("."):
        raise StillhouseError(
            f"Cannot set {public_override!r}. Write KEY=VALUE, as in teacher.epochs=8.",
            reason="invalid_override",
        )
    value_text = match["value"]
    # Unquoted text with spaces is taken literally, so " #" in a path does not start a comment.
    is_literal = " " in value_text and value_text[0] not in "[{'\""
    try:
        value = value_text if is_literal else load_yaml(value_text, "--set")
    except YAMLError:
        raise StillhouseError(
            f"Cannot set {public_override!r}: the value is not valid YAML.",
            reason="invalid_override",
        ) from None
    return build_nested_dict(match["key"], value)


def build_nested_dict(dotted_key: str, value: Any) -> dict[str, Any]:
    """Return `{"a": {"b": value}}` for the key `a.b`."""
    for key in reversed(dotted_key.split(".")):
        value = {key: value}
    return value


def merge_into_yaml(text: str, changes: Iterable[Mapping[str, Any]]) -> str:
    """Deep-merge each of `changes` into the text of a params.yaml. The result is not validated.

    The path of the NPZ export follows `data.name`, and integer temperatures become floats.
    """
    document = load_yaml(text) or {}
    for change in changes:
        old_npz_path = _get_expected_npz_path(document)
        _merge_mapping(document, change)
        if get_nested_value(document, "convert.npz.to") == old_npz_path:
            document["convert"]["npz"]["to"] = _get_expected_npz_path(document)
    if _has_integer_temperature(document):
        temperatures = document["soft_labels"]["temperatures"]
        for index, temperature in enumerate(temperatures):
            if _is_integer(temperature):
                temperatures[index] = float(temperature)
    return _restore_section_comments(dump_yaml(document), text)


def load_yaml(text: str, origin: object = paths.PARAMS_FILE) -> Any:
    """Parse YAML in round-trip mode, which keeps comments, quotes and flow style.

    Args:
        text: The YAML document.
        origin: The name of the file or option, for the error about excessive aliases.
    """
    check_alias_expansion(text, origin)
    return _create_round_trip_yaml().load(text)


def dump_yaml(document: Any) -> str:
    stream = io.StringIO()
    _create_round_trip_yaml().dump(document, stream)
    return stream.getvalue()


class _ExplicitNullRepresenter(RoundTripRepresenter):
    """Writes None as `null`, where ruamel.yaml would write an empty value."""


_ExplicitNullRepresenter.add_representer(
    type(None),
    lambda representer, _: representer.represent_scalar("tag:yaml.org,2002:null", "null"),
)


def _create_round_trip_yaml() -> YAML:
    yaml = YAML()
    yaml.Representer = _ExplicitNullRepresenter
    yaml.preserve_quotes = True
    yaml.width = 4096  # do not wrap lines
    yaml.indent(mapping=2, sequence=4, offset=2)
    return yaml


def _merge_mapping(target: Any, change: Mapping, key_path: tuple[str, ...] = ()) -> None:
    """Merge `change` in place into `target`, the round-trip mapping at `key_path`."""
    is_collection = len(key_path) == 1 and key_path[0] in _COLLECTION_SECTIONS
    for key, value in change.items():
        is_nested_change = isinstance(value, Mapping) and len(value) > 0
        if is_nested_change and not key_path and key in _ADDABLE_SECTIONS and not target.get(key):
            target[key] = CommentedMap()

        if value is None and is_collection:
            _remove_entry(target, section=key_path[0], key=key)
        elif is_nested_change and isinstance(target.get(key), Mapping):
            anchor = getattr(target[key], "anchor", None)
            if anchor and anchor.value:
                # Edit a copy, so that the aliases of this mapping keep their values.
                target[key] = target[key].copy()
                target[key].yaml_set_anchor(None)
            _merge_mapping(target[key], value, (*key_path, key))
        else:
            target[key] = value


def _remove_entry(collection: CommentedMap, section: str, key: str) -> None:
    if key not in collection:
        raise StillhouseError(
            f"{paths.PARAMS_FILE} has no {section}.{key} to remove.", reason="unknown_entry"
        )
    del collection[key]
    if not collection:
        # In block style, ruamel.yaml would put the {} on a separate line, after any comment.
        collection.fa.set_flow_style()


def _restore_section_comments(edited_text: str, original_text: str) -> str:
    """Reinsert the lines above each top-level key, if the edit removed them.

    ruamel.yaml attaches those lines to the preceding entry, and drops them with that entry.
    """
    original_comments = {
        match["key"]: match["comments"] for match in _SECTION_HEADER_PATTERN.finditer(original_text)
    }

    def restore_comments(match: re.Match[str]) -> str:
        comments = match["comments"] or original_comments.get(match["key"], "")
        return comments + match["key"]

    return _SECTION_HEADER_PATTERN.sub(restore_comments, edited_text)


def _check_added_keys(original: Mapping, edited: Mapping) -> None:
    """Reject a misspelled section or student, which the schema would accept as a new one."""
    known_sections = list(dict.fromkeys([*original, *_ADDABLE_SECTIONS]))
    for section in edited:
        if section not in known_sections:
            raise StillhouseError(
                f"There is no section {section!r}. {suggest_choice(section, known_sections)}",
                reason="unknown_section",
            )

    students = get_nested_value(edited, "students")
    if not isinstance(students, Mapping):
        return
    known_students = list(get_nested_value(original, "students") or ())
    for name, student in students.items():
        if name not in known_students and not get_nested_value(student, "architecture"):
            raise StillhouseError(
                f"There is no student {name!r}. {suggest_choice(name, known_students)} "
                f"To add one, set students.{name}.architecture too.",
                reason="unknown_student",
            )


def _get_expected_npz_path(document: Any) -> str:
    return f"data/{get_nested_value(document, 'data.name')}.npz"


def _has_integer_temperature(document: Any) -> bool:
    """Return whether `soft_labels.temperatures` has an integer, which must become a float.

    DVC interpolates `3` into an output's file name as written, but the config holds `3.0`.
    """
    temperatures = get_nested_value(document, "soft_labels.temperatures")
    return isinstance(temperatures, list) and any(map(_is_integer, temperatures))


def _is_integer(value: Any) -> bool:
    return isinstance(value, int) and not isinstance(value, bool)
