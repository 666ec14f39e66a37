"""The `__main__` of every stage: load the config, run the stage and verify its inputs."""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from urllib.parse import quote

from stillhouse.config.loading import load_config
from stillhouse.config.schema import PipelineConfig
from stillhouse.utils import paths
from stillhouse.utils.atomic import write_bytes_atomically
from stillhouse.utils.logging import configure_console_logging
from stillhouse.workspace.fingerprints import load_yaml

from .error_handling import exit_on_user_error
from .input_snapshot import SNAPSHOT_PATH_ENV, InputsChangedError, take_input_snapshot


def run_stage(
    stage_fn: Callable[..., None],
    *,
    clean_up_deps: Callable[[PipelineConfig], None] | None = None,
    list_mutable_deps: Callable[[PipelineConfig], Iterable[str | Path]] | None = None,
    get_persistent_output: Callable[..., Path] | None = None,
) -> None:
    """Call `stage_fn(config, *sys.argv[1:])`. Under DVC, fail if its inputs change meanwhile.

    Under DVC this function does not return: it ends the process.

    Args:
        stage_fn: Reads the stage's deps and writes its outputs.
        clean_up_deps: Deletes obsolete files from the deps, before the input snapshot is taken.
        list_mutable_deps: Returns the deps that are allowed to change while the stage runs.
        get_persistent_output: Returns the `persist: true` output that the stage replaces, which
            may contain a user's files. It receives the same arguments as `stage_fn`.
    """
    configure_console_logging()
    arguments = sys.argv[1:]
    with exit_on_user_error(detailed_exit_status=True):
        config = load_config()
        config_dict = load_yaml(paths.PARAMS_FILE)
        if clean_up_deps:
            clean_up_deps(config)

        stage_name = os.environ.get("DVC_STAGE")
        if stage_name is None:  # started manually, so dvc.lock records nothing
            stage_fn(config, *arguments)
            return

        mutable_deps = list_mutable_deps(config) if list_mutable_deps else ()
        snapshot = take_input_snapshot(stage_name, config_dict, mutable_deps)
        if load_config() != config:  # `config` and `config_dict` may be of different versions
            raise InputsChangedError([str(paths.PARAMS_FILE)])

        # Only a flow sets this. Under bare DVC, the stage does the flow's bookkeeping itself.
        snapshot_path = os.environ.get(SNAPSHOT_PATH_ENV)
        if snapshot_path is None:
            if get_persistent_output and get_persistent_output(config, *arguments).exists():
                _check_untracked_outputs(stage_name)
            write_bytes_atomically(get_in_progress_marker(stage_name), b"")

        try:
            stage_fn(config, *arguments)
        finally:  # a changed input also explains any error that it caused
            snapshot.verify()

        if snapshot_path is None:
            get_in_progress_marker(stage_name).unlink()
        else:
            Path(snapshot_path).write_text(json.dumps(snapshot.to_dict()))

    # Interpreter shutdown is slow with torch loaded, and an edit in that time would go undetected.
    sys.stdout.flush()
    os._exit(0)


def get_in_progress_marker(stage_name: str) -> Path:
    """Return the file that exists from a stage's start until its outputs are in DVC's cache."""
    return paths.STATE_DIRECTORY / "unfinished" / quote(stage_name, safe="@")


def _check_untracked_outputs(stage_name: str) -> None:
    """Exit if the stage would delete a user's files. A subprocess checks, as that imports DVC."""
    command = [sys.executable, "-Pm", "stillhouse.flows.dvc.untracked_outputs", stage_name]
    if subprocess.run(command).returncode != 0:
        sys.exit(os.EX_DATAERR)  # the subprocess has written the error message
