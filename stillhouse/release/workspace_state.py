"""The release as this workspace last saw it, which neither git nor DVC can change.

It shows whether release.dvc was changed from outside, and keeps the history rows that such a change
would drop. Every run reads it, so this module must stay quick to import.
"""

import json
from dataclasses import dataclass

from stillhouse.release import registry
from stillhouse.release.history import HistoryRow
from stillhouse.utils import paths
from stillhouse.utils.atomic import write_bytes_atomically

FORMAT_VERSION = 1
STATE_FILE = paths.STATE_DIRECTORY / "last-release.json"
DVC_FILE = paths.RELEASE_DIRECTORY.with_suffix(".dvc")


@dataclass(frozen=True)
class WorkspaceState:
    dvc_file_text: str
    model_name: str
    sha256: str
    history: list[HistoryRow]
    # A change of release/ has begun, and release.dvc may not record it yet.
    is_changing: bool = False


def read_dvc_file() -> str:
    return registry.read_optional_file(DVC_FILE).decode(errors="replace")


def capture_workspace_state(is_changing: bool = False) -> WorkspaceState:
    """Describe release.dvc and release/ as they are now."""
    record = registry.recover_release_record()
    history = registry.load_history()
    return WorkspaceState(read_dvc_file(), record.model_name, record.sha256, history, is_changing)


def load_workspace_state() -> WorkspaceState | None:
    """Return the saved state, or None if it is missing or unreadable."""
    try:
        stored = json.loads(STATE_FILE.read_bytes())
        if stored["version"] != FORMAT_VERSION:
            return None
        return WorkspaceState(
            dvc_file_text=stored["dvc_file"],
            model_name=stored["name"],
            sha256=stored["sha256"],
            history=stored["history"],
            is_changing=stored["is_changing"],
        )
    except FileNotFoundError, ValueError, LookupError, TypeError:
        return None


def save_workspace_state(state: WorkspaceState) -> None:
    if state == load_workspace_state():
        return
    stored = {
        "version": FORMAT_VERSION,
        "dvc_file": state.dvc_file_text,
        "name": state.model_name,
        "sha256": state.sha256,
        "history": state.history,
        "is_changing": state.is_changing,
    }
    write_bytes_atomically(STATE_FILE, json.dumps(stored).encode())
