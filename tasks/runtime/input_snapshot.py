"""Detecting params and deps that change while a stage runs.

DVC hashes a stage's params and deps after its command ends. It would record an edit made during
the run as the input of outputs that were computed without it, so the stage fails instead.
"""

import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from ruamel.yaml import YAMLError

from stillhouse.config.base import get_nested_value
from stillhouse.utils import paths
from stillhouse.utils.errors import StillhouseError
from stillhouse.utils.filesystem import list_source_files
from stillhouse.workspace import fingerprints
from stillhouse.workspace.fingerprints import FINGERPRINTS_FILE, load_yaml

from .. import PROCESS_START_NS

# Where a stage saves its InputSnapshot. The flow verifies it again after DVC has hashed the inputs.
SNAPSHOT_PATH_ENV = "STILLHOUSE_INPUT_SNAPSHOT"


class InputsChangedError(StillhouseError):
    """Params (as dotted keys) or deps (as paths) changed while a stage ran."""

    def __init__(self, changed_names: Iterable[str]) -> None:
        super().__init__(
            f"{', '.join(changed_names)} changed while the stage ran, so its outputs are "
            "discarded. Run it again.",
            reason="inputs_changed",
        )


@dataclass(frozen=True)
class InputSnapshot:
    """A stage's params and deps at its start.

    Attributes:
        params: The value of each dotted key of params.yaml.
        stat_digests: A digest of each dep's file metadata, or None if the dep may change.
    """

    params: dict[str, Any]
    stat_digests: dict[str, str | None]

    def to_dict(self) -> dict[str, Any]:
        return {"params": self.params, "stat_digests": self.stat_digests}

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        return cls(params=values["params"], stat_digests=values["stat_digests"])

    def verify(self) -> None:
        """Raise InputsChangedError if a param or dep now differs from the snapshot."""
        try:
            config_dict = load_yaml(paths.PARAMS_FILE)
        except YAMLError, FileNotFoundError:
            raise InputsChangedError([str(paths.PARAMS_FILE)]) from None
        changed_params = [
            key for key, value in self.params.items() if get_nested_value(config_dict, key) != value
        ]
        changed_deps = [
            dep
            for dep, digest in self.stat_digests.items()
            if digest is not None and digest != _compute_stat_digest(dep)
        ]
        if changed_params or changed_deps:
            raise InputsChangedError([*changed_params, *changed_deps])


def take_input_snapshot(
    stage_name: str, config_dict: dict[str, Any], mutable_deps: Iterable[str | Path]
) -> InputSnapshot:
    """Record the params and deps that dvc.yaml declares for a stage.

    Args:
        stage_name: DVC's name for the stage, such as `student@tiny-cnn`.
        config_dict: The content of params.yaml that the stage uses.
        mutable_deps: Deps that are allowed to change while the stage runs.

    Raises:
        InputsChangedError: If the stage's code was modified after this process started.
        StillhouseError: If the running code is not the code that DVC would record.
    """
    group_name, _, foreach_key = stage_name.partition("@")
    definitions = fingerprints.get_stage_definitions(load_yaml(paths.PIPELINE_FILE))
    definition = definitions.get(group_name, {})
    variables = {**config_dict, "key": foreach_key}
    deps = [_interpolate(dep, variables) for dep in definition.get("deps", [])]

    # An entry is either a key of params.yaml or a mapping from another file to its keys.
    entries = definition.get("params", [])
    param_keys = [_interpolate(entry, variables) for entry in entries if isinstance(entry, str)]
    is_installed_workspace = any(
        isinstance(entry, dict) and str(FINGERPRINTS_FILE) in entry for entry in entries
    )
    if is_installed_workspace:
        code_paths = _resolve_installed_code(group_name)
        deps.append(str(FINGERPRINTS_FILE))
    else:
        code_paths = _resolve_checkout_code(deps)

    mutable_paths = {Path(dep) for dep in mutable_deps}
    stat_digests = {
        dep: None if Path(dep) in mutable_paths else _compute_stat_digest(dep)
        for dep in (*deps, *code_paths)
    }
    _check_unmodified_since_start(code_paths)
    params = {key: get_nested_value(config_dict, key) for key in param_keys}
    return InputSnapshot(params, stat_digests)


def _resolve_installed_code(group_name: str) -> list[str]:
    """Return the installed paths of a stage's code, which must match its entry in code.yaml."""
    code_deps = fingerprints.load_code_deps().get(group_name, [])
    recorded_fingerprint = load_yaml(FINGERPRINTS_FILE).get(group_name)
    if recorded_fingerprint != fingerprints.compute_fingerprint(code_deps):
        raise StillhouseError(
            f"The installed Stillhouse does not match the fingerprint of {group_name} in "
            f"{FINGERPRINTS_FILE}. Run `stillhouse run` or `stillhouse upgrade` to update the "
            "workspace.",
            reason="fingerprint_mismatch",
        )
    return [str(fingerprints.resolve_code_dep(dep)) for dep in code_deps]


def _resolve_checkout_code(deps: list[str]) -> list[str]:
    """Return the deps that are source code, which must be the files that Python imported."""
    code_deps = [dep for dep in deps if fingerprints.is_code_dep(dep)]
    for dep in code_deps:
        imported_path = fingerprints.resolve_code_dep(dep)
        tracked_path = Path(dep).resolve()
        if imported_path.resolve() != tracked_path:
            raise StillhouseError(
                f"DVC would record {tracked_path}, but Python imported {imported_path}. "
                "Run the stage as `python -m tasks.NAME`, without PYTHONSAFEPATH.",
                reason="import_path_mismatch",
            )
    return code_deps


def _check_unmodified_since_start(code_paths: list[str]) -> None:
    """Detect an edit between the imports and the snapshot, which the digests cannot reveal."""
    modified_files = [
        str(file)
        for code_path in code_paths
        for file in list_source_files(Path(code_path))
        if file.stat().st_ctime_ns > PROCESS_START_NS
    ]
    if modified_files:
        raise InputsChangedError(modified_files)


def _interpolate(text: str, variables: dict[str, Any]) -> str:
    """Replace each `${dotted.key}` in `text`, as DVC does."""

    def get_replacement(match: re.Match[str]) -> str:
        return str(get_nested_value(variables, match[1].strip()))

    return re.sub(r"\$\{(.+?)\}", get_replacement, text)


def _compute_stat_digest(path: str) -> str:
    """Hash file metadata, not content. Any write changes the digest, even a reverted one."""
    digest = hashlib.sha256()
    for file in list_source_files(Path(path)):
        stat = file.stat()
        digest.update(bytes(file))
        digest.update(f"\0{stat.st_ino} {stat.st_size} {stat.st_mtime_ns}\0".encode())
    return digest.hexdigest()
