"""Finding the workspace that contains the current directory."""

import os
from pathlib import Path

from stillhouse.utils import paths
from stillhouse.utils.errors import StillhouseError


def change_to_workspace_root() -> None:
    """Change to the nearest directory, from the current one upwards, with dvc.yaml and .dvc/."""
    current_directory = Path.cwd()
    for directory in (current_directory, *current_directory.parents):
        if (directory / paths.PIPELINE_FILE).is_file() and (directory / ".dvc").is_dir():
            os.chdir(directory)
            return
    raise StillhouseError(
        f"{current_directory} is not inside a workspace. Create one with `stillhouse init DIR`.",
        reason="not_a_workspace",
    )
