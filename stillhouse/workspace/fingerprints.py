"""The location of Stillhouse's files, in a checkout or a wheel, and each stage's code fingerprint.

An installed workspace has no source files for DVC to hash, so DVC tracks the fingerprints in
code.yaml instead.
"""

import hashlib
from importlib.metadata import version
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

import stillhouse
from stillhouse.config.aliases import check_alias_expansion
from stillhouse.utils import paths
from stillhouse.utils.filesystem import list_source_files
from stillhouse.utils.hashing import compute_cache_key

FINGERPRINTS_FILE = Path("code.yaml")

_PACKAGE_DIRECTORY = Path(stillhouse.__file__).parent
_IS_WHEEL = (_PACKAGE_DIRECTORY / "template").is_dir()
# The repository's root, or the wheel's copy of the files that a workspace needs from it.
TEMPLATE_DIRECTORY = _PACKAGE_DIRECTORY / "template" if _IS_WHEEL else _PACKAGE_DIRECTORY.parent
# The location of each top-level source directory that dvc.yaml names.
_CODE_DIRECTORIES = {
    "stillhouse": _PACKAGE_DIRECTORY,
    "tasks": (_PACKAGE_DIRECTORY if _IS_WHEEL else TEMPLATE_DIRECTORY) / "tasks",
}


def load_yaml(path: Path) -> Any:
    """Parse a YAML file into built-in types, without comments or validation."""
    text = path.read_text(encoding="utf-8")
    check_alias_expansion(text, path)
    return YAML(typ="safe").load(text)


def get_stage_definitions(pipeline: dict[str, Any]) -> dict[str, Any]:
    """Return the stages of a parsed dvc.yaml by name. A `foreach` group counts as one stage."""
    return {name: stage.get("do", stage) for name, stage in pipeline["stages"].items()}


def is_code_dep(dep: str) -> bool:
    """Return whether a dep in dvc.yaml is Stillhouse's source code, as opposed to data."""
    return dep.partition("/")[0] in _CODE_DIRECTORIES


def load_code_deps() -> dict[str, list[str]]:
    """Return the source files and directories that the template dvc.yaml lists for each stage."""
    definitions = get_stage_definitions(load_yaml(TEMPLATE_DIRECTORY / paths.PIPELINE_FILE))
    return {
        name: [dep for dep in definition["deps"] if is_code_dep(dep)]
        for name, definition in definitions.items()
    }


def resolve_code_dep(dep: str) -> Path:
    """Return the path of a code dep in the running Stillhouse."""
    top_level_name, _, relative_path = dep.partition("/")
    return _CODE_DIRECTORIES[top_level_name] / relative_path


def compute_fingerprint(deps: list[str]) -> str:
    """Hash the names and content of the files in code deps, independently of where they are."""
    digest = hashlib.sha256()
    for dep in deps:
        for file in list_source_files(resolve_code_dep(dep)):
            digest.update(file.name.encode())
            digest.update(hashlib.sha256(file.read_bytes()).digest())
    return digest.hexdigest()[:16]


def compute_training_key(stage_name: str, custom_directory: Path, *inputs: object) -> str:
    """Return a cache key for a training result.

    It covers `inputs` (as `compute_cache_key` accepts them), the stage's code, the user's code in
    `custom_directory` and the version of torch.
    """
    group_name = stage_name.partition("@")[0]
    code_fingerprint = compute_fingerprint(load_code_deps()[group_name])
    custom_files = list_source_files(custom_directory)
    return compute_cache_key(*inputs, code_fingerprint, *custom_files, version("torch"))
