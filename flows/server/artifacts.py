"""The `results` and `history` artifacts of the Prefect UI.

Prefect is imported inside the functions, after `lifecycle.connect` has configured it.
"""

import logging
import os
import shutil
import uuid
from pathlib import Path

import httpx

from stillhouse.flows.server import lifecycle
from stillhouse.release import headline, registry
from stillhouse.report import summary
from stillhouse.report.formatting import (
    encode_data_uri,
    escape_markdown,
    format_markdown_table,
    format_percent,
)
from stillhouse.utils import paths
from stillhouse.utils.errors import StillhouseError

logger = logging.getLogger(__name__)

MAX_STORED_REPORTS = 100
MAX_HISTORY_ROWS = 60


def publish_results(record: registry.ReleaseRecord) -> None:
    """Create both artifacts. Inside a task, they belong to its task run and flow run."""
    from prefect import get_client
    from prefect.client.schemas.actions import ArtifactCreate
    from prefect.runtime import flow_run, task_run

    contents = {
        "results": ("Results and report", _format_results(record)),
        "history": ("Release decisions over the runs", _format_history()),
    }
    with get_client(sync_client=True) as client:
        for key, (description, markdown) in contents.items():
            artifact = ArtifactCreate(
                key=key,
                type="markdown",
                description=description,
                data=markdown,
                flow_run_id=flow_run.id,
                task_run_id=task_run.id,
            )
            client.create_artifact(artifact)


def publish_manual_release() -> None:
    """Publish a change made by `stillhouse release`, if a server is up. Hold the workspace lock.

    Otherwise `stillhouse serve` publishes it when it starts.
    """
    if not os.environ.get("PREFECT_API_URL") and not lifecycle.get_local_address():
        return
    try:
        with lifecycle.connect():
            publish_unpublished_release()
    except (StillhouseError, httpx.HTTPError) as error:
        logger.warning("The release has changed, but the Prefect UI does not show it: %s", error)


def publish_unpublished_release() -> None:
    """Publish the release unless the latest `history` artifact already has its last decision."""
    from prefect import get_client
    from prefect.client.schemas.filters import ArtifactCollectionFilter

    if not registry.HISTORY_FILE.exists():
        return
    history_filter = ArtifactCollectionFilter.model_validate({"key": {"any_": ["history"]}})
    with get_client(sync_client=True) as client:
        latest = client.read_latest_artifacts(artifact_filter=history_filter)
    if [artifact.data for artifact in latest] != [_format_history()]:
        publish_results(registry.load_release_record())


def _format_results(record: registry.ReleaseRecord) -> str:
    sections = [headline.format_markdown(record.headline)]
    if paths.RELEASE_PAGE_FILE.exists():
        sections.append(_store_report())
    if paths.REPORT_FILE.exists():  # a clone may have pulled only the release
        sections.append(summary.format_markdown_summary())
    for image_file in _list_pictures():
        sections.append(f"![{image_file.stem}]({encode_data_uri(image_file.read_bytes())})")
    return "\n\n".join(sections)


def _list_pictures() -> list[Path]:
    """Return the run's charts, and the released model's errors in place of the candidate's."""
    charts = [paths.PICTURES_DIRECTORY / name for name in ("size.png", "curves.png")]
    pictures = [paths.RELEASE_ERRORS_PICTURE, *charts]
    return [path for path in pictures if path.exists()]


def _store_report() -> str:
    """Copy the release's report page for the local server. Return a link to it."""
    if not lifecycle.is_local_server():
        return f"The full report is {escape_markdown(paths.RELEASE_PAGE_FILE.resolve())}."
    report_id = uuid.uuid4()
    lifecycle.REPORT_DIRECTORY.mkdir(exist_ok=True)
    shutil.copyfile(paths.RELEASE_PAGE_FILE, lifecycle.REPORT_DIRECTORY / f"{report_id}.html")
    reports = sorted(lifecycle.REPORT_DIRECTORY.iterdir(), key=lambda file: file.stat().st_mtime)
    for expired_report in reports[:-MAX_STORED_REPORTS]:
        expired_report.unlink()
    return f"**[Open the full report](/report/{report_id})**"  # no host, so a tunnel works too


def _format_history() -> str:
    rows = []
    for entry in reversed(registry.load_history()[-MAX_HISTORY_ROWS:]):
        image_count = int(entry["test_images"])
        accuracy = format_percent(float(entry["test_accuracy"] or "nan"), image_count)
        if entry["has_training_record"] == "false":
            accuracy += ", possibly on training images"
        time = entry["time"][:16].replace("T", " ")
        rows.append(
            [time, entry["decision"], entry["model"], accuracy, f"{image_count:,}", entry["change"]]
        )
    headings = ["Time (UTC)", "Decision", "Released model", "Accuracy", "Test images", "Change"]
    return (
        f"{format_markdown_table(headings, rows)}\n\n"
        "Each accuracy is on the test images of its time, so rows are not comparable. "
        "Change compares two models on the same images. "
        f"{registry.HISTORY_FILE} has every decision, with its reason."
    )
