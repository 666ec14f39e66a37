"""Restores the release that release.dvc names, after a git command or damage to its files."""

import hashlib
import logging
from dataclasses import replace
from pathlib import Path

from dvc.repo import Repo

from stillhouse.data.manifest_paths import LEGACY_MANIFEST_DIRECTORY, MANIFEST_DIRECTORY
from stillhouse.flows.dvc.untracked_outputs import PARTIAL_OUTPUT_DIRECTORY
from stillhouse.release import registry
from stillhouse.release.headline import update_headline
from stillhouse.release.history import encode_history, merge_histories, parse_history
from stillhouse.release.registry import (
    HISTORY_FILE,
    MODEL_FILE,
    PREVIOUS_MODEL_FILE,
    RECORD_FILE,
    ReleaseRecord,
    read_optional_file,
)
from stillhouse.release.workspace_state import (
    DVC_FILE,
    WorkspaceState,
    capture_workspace_state,
    read_dvc_file,
)
from stillhouse.utils import paths
from stillhouse.utils.atomic import write_bytes_atomically
from stillhouse.utils.errors import StillhouseError

logger = logging.getLogger(__name__)

# The other files of release/, such as the card, are the user's to edit.
_GENERATED_FILES = (MODEL_FILE, PREVIOUS_MODEL_FILE, HISTORY_FILE, RECORD_FILE)

type FileContents = dict[Path, bytes | None]  # None deletes the file


def check_out_release(repo: Repo, state: WorkspaceState | None) -> None:
    """Like `dvc checkout release.dvc`, but atomic, and no edit or history row is lost.

    Args:
        state: The release as the last run left it; None in a clone or after an upgrade.

    Raises:
        StillhouseError: If release.dvc names another release, which DVC's cache lacks.
    """
    is_same_release = state is not None and state.dvc_file_text == read_dvc_file()
    files, is_complete = _read_changed_files(repo)
    if not is_complete and not is_same_release:
        raise StillhouseError(
            f"{DVC_FILE} names a release whose files are not in DVC's cache. Fetch them with "
            "`dvc pull`, or delete that file to start a new release history.",
            reason="release_not_in_cache",
        )

    if state is None or state.is_changing:
        state = capture_workspace_state()
    record = registry.parse_release_record(
        files.get(RECORD_FILE) or read_optional_file(RECORD_FILE)
    )
    is_model_changed = record is not None and state.sha256 not in ("", record.sha256)
    if not is_model_changed:
        files = {
            path: content for path, content in files.items() if not _is_edited(repo, path, content)
        }
    restored_paths = ", ".join(map(str, files))
    for path in files:
        _back_up_if_uncached(repo, path)

    tracked_history = parse_history(files.get(HISTORY_FILE) or read_optional_file(HISTORY_FILE))
    history = merge_histories(tracked_history, state.history)
    if record and is_model_changed:
        record = _build_restored_record(record, state)
        files[RECORD_FILE] = registry.encode_release_record(record)
        history = [*history, registry.build_history_row(record, "", "")]
    if history != tracked_history:
        files[HISTORY_FILE] = encode_history(history)
    _write_files(files)

    if record and is_model_changed:
        logger.warning("%s", record.reason)
    elif restored_paths:
        logger.warning("Restored %s to the version in %s.", restored_paths, DVC_FILE)


def _read_changed_files(repo: Repo) -> tuple[FileContents, bool]:
    """Return the cached content of each file that differs, and whether the cache has them all."""
    files: FileContents = {}
    is_complete = True
    for output in repo.stage.load_one(DVC_FILE).outs:
        directory = Path(output.def_path)
        is_release = directory == paths.RELEASE_DIRECTORY
        is_unchanged = output.exists and not output.changed_checksum()
        # DVC trusts a file's size and modification time, which corruption does not always change.
        if is_unchanged and (not is_release or registry.is_release_intact()):
            continue
        if not output.cache.exists(output.hash_info.value):
            is_complete = False
            continue
        md5s = {directory.joinpath(*key): info.value for key, _, info in output.get_obj()}
        if is_release:
            files |= {path: None for path in _GENERATED_FILES if path.exists() and path not in md5s}
        for path, md5 in md5s.items():
            if path.parent == LEGACY_MANIFEST_DIRECTORY:
                path = MANIFEST_DIRECTORY / path.name
            if path.exists() and _compute_md5(path.read_bytes()) == md5:
                continue
            content = read_optional_file(Path(output.cache.oid_to_path(md5)))
            if _compute_md5(content) == md5:
                files[path] = content
            else:
                is_complete = False
    return files, is_complete


def _is_edited(repo: Repo, path: Path, tracked_content: bytes | None) -> bool:
    """Return whether `path` differs because the user edited it, and not by damage or by git."""
    if path in _GENERATED_FILES or not path.is_relative_to(paths.RELEASE_DIRECTORY):
        return False
    is_truncated = (tracked_content or b"").startswith(read_optional_file(path))
    return not is_truncated and not _is_cached(repo, path)


def _back_up_if_uncached(repo: Repo, path: Path) -> None:
    if read_optional_file(path) and not _is_cached(repo, path):
        backup_path = PARTIAL_OUTPUT_DIRECTORY / path
        write_bytes_atomically(backup_path, path.read_bytes())
        logger.warning("%s does not match %s. A copy of it is %s.", path, DVC_FILE, backup_path)


def _build_restored_record(record: ReleaseRecord, state: WorkspaceState) -> ReleaseRecord:
    """Return `record` as a decision that is not current, so that the run goes on to report it."""
    tracked_model = (
        f"{record.model_name} (SHA-256 {record.sha256[:8]})" if record.sha256 else "none"
    )
    reason = (
        f"The live model changed from {state.model_name} (SHA-256 {state.sha256[:8]}) to "
        f"{tracked_model}, because {DVC_FILE} changed, as by a git command."
    )
    return replace(
        record,
        decision="restored",
        reason=reason,
        reason_code="dvc_file_changed",
        decision_key="",
        headline=update_headline(record.headline, {"Change": None, "Reason": reason}),
    )


def _write_files(files: FileContents) -> None:
    release_files = {}
    for path, content in files.items():
        if path.is_relative_to(paths.RELEASE_DIRECTORY):
            release_files[path] = content
        else:
            write_bytes_atomically(path, content or b"")
    registry.write_release_files(release_files)


def _is_cached(repo: Repo, path: Path) -> bool:
    return repo.cache.local.exists(_compute_md5(path.read_bytes()))


def _compute_md5(content: bytes) -> str:
    return hashlib.md5(content, usedforsecurity=False).hexdigest()
