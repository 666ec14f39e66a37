"""Loading of params.yaml, including the checks that involve more than one section."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from stillhouse.config.base import NAME_PATTERN
from stillhouse.config.data import FORMAT_NAMES
from stillhouse.config.schema import PipelineConfig
from stillhouse.config.validation import (
    NAME_RULE,
    ValidationIssue,
    parse_config,
    read_config_text,
    suggest_choice,
)
from stillhouse.utils import paths
from stillhouse.utils.errors import StillhouseError
from stillhouse.utils.urls import find_url_error, is_url

_EXPORT_PATH_PATTERN = r"data(/\w[\w.-]*)+"


def load_config(path: Path = paths.PARAMS_FILE) -> PipelineConfig:
    """Read and validate params.yaml.

    Raises:
        StillhouseError: If the file is missing or invalid, with one line for each invalid key.
    """
    if not path.exists():
        raise StillhouseError(
            f"{path.absolute()} does not exist. "
            "Change to a workspace directory, or create one with `stillhouse init DIR`.",
            reason="not_a_workspace",
        )
    return parse_pipeline_config(read_config_text(path), path)


def parse_pipeline_config(text: str, path: Path = paths.PARAMS_FILE) -> PipelineConfig:
    """Validate `text` as the content of `path`. Sections of the user's own stages are ignored."""
    return parse_config(
        PipelineConfig,
        text,
        path,
        find_issues=lambda config: _find_issues(config, workspace_root=path.parent),
        allow_extra_sections=True,
    )


def list_data_outputs(config: PipelineConfig) -> list[str]:
    """Return the stage outputs under data/. Each is replaced when its stage runs."""
    export_paths = [export.to for export in config.convert.values()]
    return [*_list_non_export_outputs(config), *export_paths]


def _list_non_export_outputs(config: PipelineConfig) -> list[str]:
    soft_npz_paths = [
        f"data/{config.data.name}_soft_{temperature}.npz"
        for temperature in config.soft_labels.temperatures
    ]
    fixed_paths = [paths.RAW_DIRECTORY, paths.PREPARED_DIRECTORY, paths.SOFT_LABELS_FILE]
    return [*map(str, fixed_paths), *soft_npz_paths]


def _find_issues(config: PipelineConfig, workspace_root: Path) -> Iterator[ValidationIssue]:
    yield from _find_student_name_issues(config)
    yield from _find_export_issues(config, workspace_root)
    yield from _find_source_issues(config, workspace_root)
    yield from _find_weights_issues(config)


def _find_student_name_issues(config: PipelineConfig) -> Iterator[ValidationIssue]:
    names_by_lowercase: dict[str, str] = {}
    for name in config.students:
        lowercase_name = name.lower()
        if not re.fullmatch(NAME_PATTERN, name):
            message = f"this name is used in paths and commands. Use {NAME_RULE}."
        elif lowercase_name == "teacher" or lowercase_name.endswith(("-control", "-int8")):
            message = "teacher, NAME-control and NAME-int8 are reserved names. Rename this student."
        elif lowercase_name in names_by_lowercase:
            message = (
                f"this name collides with {names_by_lowercase[lowercase_name]} on a "
                "case-insensitive file system. Rename one of them."
            )
        else:
            names_by_lowercase[lowercase_name] = name
            continue
        yield ValidationIssue(("students", name), message)


def _find_export_issues(config: PipelineConfig, workspace_root: Path) -> Iterator[ValidationIssue]:
    other_outputs = _list_non_export_outputs(config)
    npz_path = f"data/{config.data.name}.npz"
    for format_name, export in config.convert.items():
        key_path = ("convert", format_name, "to")
        if format_name not in FORMAT_NAMES:
            message = f"unknown format. {suggest_choice(format_name, FORMAT_NAMES)}"
            yield ValidationIssue(("convert", format_name), message)
        elif format_name == "npz" and export.to != npz_path:
            message = f"with data.name {config.data.name}, this must be {npz_path}. Change either."
            yield ValidationIssue(key_path, message)
        elif not re.fullmatch(_EXPORT_PATH_PATTERN, export.to):
            message = f"must be a relative path under data/, such as data/export/{format_name}."
            yield ValidationIssue(key_path, message)
        elif output := _find_overlapping_path(export.to, other_outputs, workspace_root):
            yield ValidationIssue(key_path, f"{export.to} overlaps {output}. Use a separate path.")
        other_outputs.append(export.to)


def _find_source_issues(config: PipelineConfig, workspace_root: Path) -> Iterator[ValidationIssue]:
    for key, source in config.data.sources.items():
        if message := find_url_error(source):
            yield ValidationIssue(("data", key), f"{message}.")
        if is_url(source):
            continue
        output = _find_overlapping_path(source, list_data_outputs(config), workspace_root)
        if output:
            yield ValidationIssue(
                ("data", key),
                f"{source} overlaps {output}, which DVC deletes before its stage runs. "
                "Move your data to a separate directory.",
            )


def _find_weights_issues(config: PipelineConfig) -> Iterator[ValidationIssue]:
    for dotted_key, training_config in config.training_configs.items():
        if dotted_key == "teacher":
            directory = paths.CUSTOM_TEACHER_DIRECTORY
        else:
            directory = paths.CUSTOM_STUDENTS_DIRECTORY
        weights = training_config.weights
        if weights.startswith("custom/") and not Path(weights).is_relative_to(directory):
            yield ValidationIssue(
                (*dotted_key.split("."), "weights"),
                f"put the file in {directory}/, where DVC tracks it.",
            )


def _find_overlapping_path(path: str, candidates: list[str], workspace_root: Path) -> str | None:
    """Return the first candidate that equals `path`, contains it or is inside it.

    Symbolic links are resolved, and case is ignored, since the file system may ignore it.
    """

    def normalize_path(relative_path: str) -> Path:
        return Path(os.path.realpath(workspace_root / relative_path).lower())

    normalized_path = normalize_path(path)
    for candidate in candidates:
        other_path = normalize_path(candidate)
        if normalized_path.is_relative_to(other_path) or other_path.is_relative_to(normalized_path):
            return candidate
    return None
