"""The files of a new workspace, derived from the repository's own files."""

import hashlib
import json
from pathlib import Path
from typing import Any

from stillhouse.config import editing
from stillhouse.utils import paths
from stillhouse.workspace import fingerprints
from stillhouse.workspace.fingerprints import FINGERPRINTS_FILE, TEMPLATE_DIRECTORY

WORKSPACE_VERSION = 2  # the key `version` in code.yaml
# pyproject.toml puts these files, dvc.yaml, params.yaml and the presets into the wheel.
_STATIC_FILE_PATTERNS = (
    ".dvc/.gitignore",
    ".dvc/config",
    ".dvcignore",
    ".gitignore",
    "custom/*/README.md",
    "prefect.yaml",
    "sources/*",
)


def read_static_files() -> dict[Path, bytes]:
    """Return the content of the files that a workspace gets unchanged, by relative path."""
    return {
        file.relative_to(TEMPLATE_DIRECTORY): file.read_bytes()
        for pattern in _STATIC_FILE_PATTERNS
        for file in sorted(TEMPLATE_DIRECTORY.glob(pattern))
    }


def list_presets() -> dict[str, Path]:
    """Return each preset's YAML file by name."""
    return {path.stem: path for path in sorted(TEMPLATE_DIRECTORY.glob("examples/*.yaml"))}


def build_pipeline() -> Any:
    """Return the repository's dvc.yaml as a round-trip YAML document for an installed workspace.

    Each stage runs the installed module, and depends on its fingerprint instead of source files.
    """
    text = (TEMPLATE_DIRECTORY / paths.PIPELINE_FILE).read_text(encoding="utf-8")
    pipeline = editing.load_yaml(text)
    for name, definition in fingerprints.get_stage_definitions(pipeline).items():
        definition["cmd"] = definition["cmd"].replace("-m tasks.", "-m stillhouse.tasks.")
        code_deps = [dep for dep in definition["deps"] if fingerprints.is_code_dep(dep)]
        for dep in code_deps:
            definition["deps"].remove(dep)
        if "params" not in definition:
            params_index = list(definition).index("deps") + 1
            definition.insert(params_index, "params", editing.load_yaml("[]"))
        definition["params"].append({str(FINGERPRINTS_FILE): [name]})
    return pipeline


def hash_stage(stage: Any) -> str:
    """Hash a stage's entry in dvc.yaml, ignoring comments and layout.

    Workspaces store these hashes in code.yaml, so the encoding must never change.
    """
    stage_json = json.dumps(stage, sort_keys=True, default=str)
    return hashlib.sha256(f"[{stage_json!r}]".encode()).hexdigest()[:12]


def render_fingerprints_file(stages: dict[str, Any]) -> str:
    """Return the text of code.yaml for a workspace whose dvc.yaml was generated with `stages`."""
    lines = [
        "# A fingerprint of each stage's installed code. `stillhouse run` updates this file.",
        f"version: {WORKSPACE_VERSION}",
    ]
    for name, code_deps in fingerprints.load_code_deps().items():
        lines.append(f"{name}: '{fingerprints.compute_fingerprint(code_deps)}'")
    lines.append("written: # a hash of each generated stage in dvc.yaml, to detect your edits")
    for name, stage in stages.items():
        lines.append(f"  {name}: '{hash_stage(stage)}'")
    return "\n".join(lines) + "\n"
