"""`stillhouse init`: creating a workspace."""

import os
import re
import shutil
import subprocess
from dataclasses import asdict
from pathlib import Path
from typing import Any

from stillhouse.config import editing
from stillhouse.config.data import ReadOptions
from stillhouse.config.loading import list_data_outputs, parse_pipeline_config
from stillhouse.utils import paths
from stillhouse.utils.atomic import write_bytes_atomically
from stillhouse.utils.errors import StillhouseError, check_url
from stillhouse.utils.urls import has_credentials, is_url, strip_credentials
from stillhouse.workspace import template
from stillhouse.workspace.credentials import create_url_reference
from stillhouse.workspace.fingerprints import FINGERPRINTS_FILE, TEMPLATE_DIRECTORY
from stillhouse.workspace.preset_selection import select_preset

MAX_DATASET_NAME_LENGTH = 64

# The initial commit is Stillhouse's, so the user needs no git identity or signing key.
_GIT_SETTINGS = ("user.name=Stillhouse", "user.email=stillhouse@localhost", "commit.gpgsign=false")


def create_workspace(
    root: Path,
    source: str | None = None,
    preset: str | None = None,
    read_options: ReadOptions | None = None,
) -> list[str]:
    """Write a workspace's files to `root`, and commit them unless it is already a git repository.

    Args:
        root: The workspace's directory. It may exist, but no file in it is overwritten.
        source: The path or URL of the images. None selects MNIST.
        preset: The name of a file in examples/. None selects one that suits the images.
        read_options: How to read the labels and pixels of `source`.

    Returns:
        Messages for the user: how the source was read, and which preset was selected.
    """
    params_text, messages = _render_params(root, source, preset, read_options or ReadOptions())
    config = parse_pipeline_config(params_text, root / paths.PARAMS_FILE)
    pipeline = template.build_pipeline()
    files = template.read_static_files()
    files[paths.PARAMS_FILE] = params_text.encode()
    files[paths.PIPELINE_FILE] = editing.dump_yaml(pipeline).encode()
    files[FINGERPRINTS_FILE] = template.render_fingerprints_file(pipeline["stages"]).encode()

    if not shutil.which("git"):
        raise StillhouseError("git is not installed, and DVC needs it.", reason="git_not_found")
    run_outputs: list[Path | str] = [
        *list_data_outputs(config),
        "dvc.lock",
        paths.MODELS_DIRECTORY,
        paths.REPORT_FILE.parent,
    ]
    _check_paths_are_unused(root, [*files, *run_outputs])
    _create_directory(root)

    if source and has_credentials(source):
        descriptor_path, descriptor_text = create_url_reference(source, root)
        files[descriptor_path] = descriptor_text.encode()
        change = {"data": {"source": str(descriptor_path)}}
        files[paths.PARAMS_FILE] = editing.merge_into_yaml(params_text, [change]).encode()
    for relative_path, content in files.items():
        write_bytes_atomically(root / relative_path, content)
    if not (root / ".git").exists():
        _create_initial_commit(root, list(files))
    return messages


def _render_params(
    root: Path, source: str | None, preset: str | None, read_options: ReadOptions
) -> tuple[str, list[str]]:
    """Return the text of params.yaml, and messages for the user about it."""
    preset_files = template.list_presets()
    if preset is not None and preset not in preset_files:
        raise StillhouseError(
            f"Unknown preset {preset!r}; expected one of: {', '.join(preset_files)}.",
            reason="unknown_preset",
        )

    source_changes = []
    messages = []
    if source is not None:
        source_location = _resolve_source_location(source, root)
        selection = select_preset(source, preset, read_options)
        preset = selection.preset
        messages = selection.messages
        data_section = {
            "name": _derive_dataset_name(source),
            "source": source_location,
            **selection.shape_params,
            **{key: value for key, value in asdict(read_options).items() if value is not None},
        }
        source_changes.append({"data": data_section, "convert": {}})

    preset_changes = editing.load_yaml(preset_files[preset or "digits"].read_text(encoding="utf-8"))
    # `photos` uses other kinds of network, so it replaces the default sections (None deletes a
    # section). Every other preset is merged into them.
    deletions: dict[str, Any] = {}
    if preset == "photos":
        deletions = dict.fromkeys(preset_changes.keys() - {"data"})
    default_text = (TEMPLATE_DIRECTORY / paths.PARAMS_FILE).read_text(encoding="utf-8")
    changes = [deletions, preset_changes, *source_changes]
    return editing.merge_into_yaml(default_text, changes), messages


def _derive_dataset_name(source: str) -> str:
    """Return a valid `data.name` from the last component of a path or URL."""
    source_path = Path(strip_credentials(source)) if is_url(source) else Path(source).resolve()
    stem = source_path.name.partition(".")[0]
    name = re.sub(r"[^A-Za-z0-9_]+", "-", stem).strip("-_")
    return name[:MAX_DATASET_NAME_LENGTH] or "images"


def _resolve_source_location(source: str, root: Path) -> str:
    """Return `data.source`, which stages resolve from `root` and not from the current directory."""
    if is_url(source):
        check_url(source, "--source")
        return source
    source_path = Path(source).expanduser().resolve()
    root = root.resolve()
    if not source_path.exists():
        if TEMPLATE_DIRECTORY / source in TEMPLATE_DIRECTORY.glob("sources/*"):
            return source  # a built-in descriptor, which the workspace will contain
        raise StillhouseError(f"--source {source} does not exist.", reason="source_not_found")
    if root.is_relative_to(source_path):
        raise StillhouseError(
            f"The workspace would be inside its source {source_path}, so its outputs would be "
            "read as data. Choose a DIR outside the source.",
            reason="workspace_inside_source",
        )
    if source_path.is_relative_to(root):
        return str(source_path.relative_to(root))
    return str(source_path)


def _check_paths_are_unused(root: Path, relative_paths: list[Path | str]) -> None:
    for relative_path in relative_paths:
        if os.path.lexists(root / relative_path):
            raise StillhouseError(
                f"{root / relative_path} already exists and would be overwritten. "
                "Choose another directory.",
                reason="path_exists",
            )


def _create_directory(root: Path) -> None:
    try:
        root.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise StillhouseError(
            f"Cannot create {root}: {error.strerror}.", reason="cannot_create_directory"
        ) from None


def _create_initial_commit(root: Path, relative_paths: list[Path]) -> None:
    """Create a git repository with one commit, which DVC's experiments and diffs need."""
    _run_git(root, "init")
    _run_git(root, "add", "--force", *map(str, relative_paths))
    _run_git(root, "commit", "--no-verify", "--message", "Create a Stillhouse workspace")


def _run_git(root: Path, subcommand: str, *arguments: str) -> None:
    command = ["git"]
    for setting in _GIT_SETTINGS:
        command += ["-c", setting]
    command += [subcommand, *arguments]
    result = subprocess.run(command, cwd=root, capture_output=True, text=True)
    if result.returncode != 0:
        raise StillhouseError(
            f"`git {subcommand}` failed in {root}: {result.stderr.strip()}", reason="git_failed"
        )
