"""The status of the release. It is read without a lock, and nothing is written."""

from stillhouse.release import registry
from stillhouse.release.headline import clear_change, update_headline
from stillhouse.release.registry import MODEL_FILE, Headline, ReleaseRecord
from stillhouse.release.workspace_state import DVC_FILE, load_workspace_state, read_dvc_file
from stillhouse.utils import paths
from stillhouse.utils.errors import StillhouseError


def load_run_record(start_time: str) -> ReleaseRecord:
    """Return the last decision, as a run that began at `start_time` reports it.

    Args:
        start_time: The result of `registry.format_current_time`.
    """
    record = registry.load_release_record()
    is_new = any(row["time"] >= start_time for row in registry.load_history()[-1:])
    return record if is_new else clear_change(record)


def load_status_headline() -> Headline:
    """Return the last decision's headline, with a warning if the next run would restore files.

    Raises:
        StillhouseError: If release.json is corrupt, or release.dvc names one that is missing.
    """
    if DVC_FILE.exists() and not registry.RECORD_FILE.exists():
        raise StillhouseError(
            f"{DVC_FILE} names a release, but {registry.RECORD_FILE} is missing. "
            f"Fetch it with `dvc pull {DVC_FILE}`.",
            reason="release_not_checked_out",
        )
    record = registry.load_release_record()
    warnings = [text for label, text in record.headline if label == "Warning"]
    if record.sha256 and record.sha256 != registry.compute_champion_sha256():
        warnings.append(
            f"{MODEL_FILE} is missing or corrupt: it does not have the recorded SHA-256. "
            "`stillhouse run` restores it."
        )
    state = load_workspace_state()
    if DVC_FILE.exists() and state and state.dvc_file_text != read_dvc_file():
        warnings.append(
            f"{DVC_FILE} has changed since the last run, as by a git command. The next run makes "
            f"{paths.RELEASE_DIRECTORY}/ match it, which may replace this model."
        )
    return update_headline(record.headline, {"Warning": " ".join(warnings)})
