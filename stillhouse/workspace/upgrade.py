"""Upgrading an installed workspace to the running Stillhouse, preserving the user's edits.

dvc.yaml gets a three-way merge, stage by stage, between:

- the base: what Stillhouse last generated, known by the hashes under `written` in code.yaml;
- the current stage in the workspace, which the user may have edited;
- the template: what the running Stillhouse generates.
"""

from collections import defaultdict
from dataclasses import asdict
from difflib import unified_diff
from pathlib import Path
from typing import Any

from stillhouse.config import editing
from stillhouse.config.base import get_nested_value
from stillhouse.config.loading import load_config
from stillhouse.config.validation import parse_yaml_mapping, read_config_text
from stillhouse.utils import paths
from stillhouse.utils.errors import StillhouseError, check_format_version
from stillhouse.utils.transaction import FileTransaction
from stillhouse.workspace import template
from stillhouse.workspace.fingerprints import FINGERPRINTS_FILE, get_stage_definitions
from stillhouse.workspace.template import hash_stage

_DVCIGNORE_FILE = Path(".dvcignore")

# Version 1 of code.yaml has no `written` key. These hashes are the base of such a workspace.
_VERSION_1_STAGE_HASHES = {
    "fetch": "84a1660a4bad",
    "prepare": "36411315b5c5",
    "convert": "21a2cd23094e",
    "teacher": "e19583c178c3",
    "soft_labels": "54b8233c380c",
    "soft_npz": "b95237618d71",
    "student": "ec2e8cfb8e30",
    "export_teacher": "0f6465420861",
    "export": "cfd584b5cb33",
    "report": "897e9b6db615",
}


def upgrade_workspace(transaction: FileTransaction, keep_edited: bool = False) -> None:
    """Update dvc.yaml and code.yaml, and add the params and files that the new stages need.

    Args:
        transaction: Receives every write, and a message about each change.
        keep_edited: Leave a stage with a merge conflict unchanged, instead of raising.

    Raises:
        StillhouseError: On a merge conflict, or if a newer Stillhouse wrote the workspace.
    """
    pipeline_text = read_config_text(paths.PIPELINE_FILE)
    if f"{FINGERPRINTS_FILE}:" not in pipeline_text:
        return  # a checkout, where DVC hashes the source files themselves

    old_record = _load_fingerprints_file()
    base_hashes = old_record.get("written", _VERSION_1_STAGE_HASHES)
    template_stages = template.build_pipeline()["stages"]
    if base_hashes != _hash_stages(template_stages):
        parse_yaml_mapping(pipeline_text, paths.PIPELINE_FILE)  # locates any syntax error
        pipeline = editing.load_yaml(pipeline_text)
        changes = _merge_stages(pipeline["stages"], base_hashes, template_stages, keep_edited)
        if changes:
            transaction.write(paths.PIPELINE_FILE, editing.dump_yaml(pipeline))
            transaction.add_message(f"Updated {paths.PIPELINE_FILE}: {'; '.join(changes)}.")
        _add_missing_params(pipeline, transaction)
        _add_missing_files(template_stages, transaction)
        _add_missing_ignore_patterns(transaction)

    new_text = template.render_fingerprints_file(template_stages)
    new_record = editing.load_yaml(new_text)
    stale_names = [name for name in template_stages if old_record.get(name) != new_record.get(name)]
    if stale_names:
        transaction.add_message(
            f"The installed code has changed for {', '.join(stale_names)}, which will rerun."
        )
    transaction.write(FINGERPRINTS_FILE, new_text)


def _load_fingerprints_file() -> dict[str, Any]:
    if not FINGERPRINTS_FILE.exists():
        return {}
    record = parse_yaml_mapping(read_config_text(FINGERPRINTS_FILE), FINGERPRINTS_FILE)
    check_format_version(FINGERPRINTS_FILE, record.get("version", 1), template.WORKSPACE_VERSION)
    return record


def _hash_stages(stages: Any) -> dict[str, str]:
    return {name: hash_stage(stage) for name, stage in stages.items()}


def _merge_stages(
    current_stages: Any, base_hashes: dict[str, str], template_stages: Any, keep_edited: bool
) -> list[str]:
    """Apply the changes from the base to the template to `current_stages`, and describe them."""
    template_hashes = _hash_stages(template_stages)
    names_by_action: dict[str, list[str]] = defaultdict(list)
    conflicts = []
    for name in dict.fromkeys([*template_stages, *base_hashes]):
        base_hash = base_hashes.get(name)
        current_hash = hash_stage(current_stages[name]) if name in current_stages else None
        template_hash = template_hashes.get(name)
        is_removed_by_user = base_hash is not None and current_hash is None
        if template_hash in (base_hash, current_hash) or is_removed_by_user:
            continue
        if current_hash != base_hash:
            conflicts.append(name)
        elif template_hash is None:
            del current_stages[name]
            names_by_action["removed"].append(name)
        else:
            current_stages[name] = template_stages[name]
            names_by_action["changed" if base_hash else "added"].append(name)

    if conflicts and not keep_edited:
        diff = "".join(
            _diff_stage(name, current_stages[name], template_stages.get(name)) for name in conflicts
        )
        raise StillhouseError(
            f"This version of Stillhouse changes {', '.join(conflicts)} in {paths.PIPELINE_FILE}, "
            f"which you have edited. No file was modified.\n\n{diff}\nMerge the lines that you "
            "need, then run `stillhouse upgrade --keep-edited`.",
            reason="upgrade_conflict",
        )
    return [f"{action} {', '.join(names)}" for action, names in names_by_action.items()]


def _diff_stage(name: str, current_stage: Any, template_stage: Any) -> str:
    def format_lines(stage: Any) -> list[str]:
        if not stage:
            return []
        return editing.dump_yaml({name: _strip_formatting(stage)}).splitlines(keepends=True)

    current_lines = format_lines(current_stage)
    template_lines = format_lines(template_stage)
    # The context is large enough to show the whole stage.
    return "".join(unified_diff(current_lines, template_lines, "yours", "Stillhouse's", n=99))


def _strip_formatting(value: Any) -> Any:
    """Convert round-trip YAML to built-in types, so that a diff omits comments and layout."""
    if isinstance(value, dict):
        return {str(key): _strip_formatting(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_strip_formatting(item) for item in value]
    return str(value) if isinstance(value, str) else value


def _add_missing_params(pipeline: Any, transaction: FileTransaction) -> None:
    """Write the default of each key that a stage names and params.yaml omits, as DVC needs it."""
    params_text = read_config_text(paths.PARAMS_FILE)
    explicit_values = parse_yaml_mapping(params_text, paths.PARAMS_FILE)
    resolved_values = asdict(load_config())
    required_keys = {
        entry
        for definition in get_stage_definitions(pipeline).values()
        for entry in definition.get("params", ())
        if isinstance(entry, str)
    }
    for key in sorted(required_keys):
        section_key, _, field_name = key.rpartition(".")
        has_default = field_name in (get_nested_value(resolved_values, section_key) or ())
        if has_default and field_name not in get_nested_value(explicit_values, section_key):
            change = editing.build_nested_dict(key, get_nested_value(resolved_values, key))
            params_text = editing.merge_into_yaml(params_text, [change])
            transaction.add_message(f"Added {key} to {paths.PARAMS_FILE} with its default value.")
    transaction.write(paths.PARAMS_FILE, params_text)


def _add_missing_files(template_stages: Any, transaction: FileTransaction) -> None:
    """Create the deps that the template provides and the workspace lacks, as under custom/."""
    definitions = get_stage_definitions({"stages": template_stages}).values()
    deps = [Path(dep) for definition in definitions for dep in definition["deps"]]
    for path, content in template.read_static_files().items():
        if any(path.is_relative_to(dep) and not dep.exists() for dep in deps):
            transaction.write(path, content)
            transaction.add_message(f"Added {path}.")


def _add_missing_ignore_patterns(transaction: FileTransaction) -> None:
    """Append the template's lines about data/prepared to .dvcignore, unless they are there."""
    template_lines = template.read_static_files()[_DVCIGNORE_FILE].decode().splitlines()
    current_lines = (
        read_config_text(_DVCIGNORE_FILE).splitlines() if _DVCIGNORE_FILE.exists() else []
    )
    required_lines = [
        line for line in template_lines if paths.PREPARED_DIRECTORY.as_posix() in line
    ]
    if set(required_lines) <= set(current_lines):
        return
    # All are written again, because a pattern with ! must follow the one that it overrides.
    other_lines = [line for line in current_lines if line not in required_lines]
    transaction.write(_DVCIGNORE_FILE, "\n".join([*other_lines, *required_lines, ""]))
    transaction.add_message(f"Updated {_DVCIGNORE_FILE}.")
