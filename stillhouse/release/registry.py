"""The files in release/. Every run reads them, so this module must stay quick to import."""

import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal, Self

from stillhouse.data.codec.strings import escape_csv_formula
from stillhouse.data.manifest_paths import LEGACY_MANIFEST_DIRECTORY, MANIFEST_DIRECTORY
from stillhouse.release.directory import update_directory
from stillhouse.release.history import HistoryRow, parse_history
from stillhouse.utils import paths
from stillhouse.utils.atomic import write_bytes_atomically
from stillhouse.utils.errors import StillhouseError, check_format_version
from stillhouse.utils.hashing import compute_sha256

logger = logging.getLogger(__name__)

FORMAT_VERSION = 3  # version 1 had only the two model files, and version 2 had seen/
SUMMARY_VERSION = 1  # of the card and the headline, which a run rewrites if theirs is lower

MODEL_FILE = paths.RELEASE_DIRECTORY / "model.onnx"
PREVIOUS_MODEL_FILE = paths.RELEASE_DIRECTORY / "previous.onnx"
CARD_FILE = paths.RELEASE_DIRECTORY / "card.md"
HISTORY_FILE = paths.RELEASE_DIRECTORY / "history.csv"
RECORD_FILE = paths.RELEASE_DIRECTORY / "release.json"

# A run decides "released", "kept", "refused" (by the quality gate) or "blocked" (by an unexplained
# change of the data). A user's pin is "chosen", and its end "lifted". "restored" means that
# release.dvc was changed to name another model.
type Decision = Literal["released", "kept", "refused", "blocked", "chosen", "lifted", "restored"]
type Headline = tuple[tuple[str, str], ...]  # (label, text) pairs


@dataclass(frozen=True)
class ReleaseRecord:
    """The latest release decision. The defaults describe a workspace without one."""

    decision: Decision | Literal[""] = ""
    reason: str = ""  # the explanation for the user
    decision_key: str = ""  # a hash of a run's decision inputs; empty after a user's command
    is_pinned: bool = False  # whether runs must keep the released model
    model_name: str = ""  # the file in models/ that model.onnx is a copy of
    sha256: str = ""  # of model.onnx
    test_accuracy: float | None = None
    test_image_count: int = 0
    previous_model_name: str = ""
    headline: Headline = ()
    reason_code: str = ""  # `reason` as a stable snake_case code
    # Whether the model's training images are known, and so are left out of `test_accuracy`.
    has_training_record: bool = True
    summary_version: int = 0
    card_sha256: str = ""  # of card.md as it was generated, to detect a user's edit

    @property
    def is_failure(self) -> bool:
        """Whether a run that ends with this decision has failed."""
        return self.decision in ("refused", "blocked")

    def to_dict(self) -> dict[str, Any]:
        """Return the content of release.json."""
        return {
            "version": FORMAT_VERSION,
            "decision": self.decision,
            "reason": self.reason,
            "reason_code": self.reason_code,
            "key": self.decision_key,
            "held": self.is_pinned,
            "name": self.model_name,
            "sha256": self.sha256,
            "accuracy": self.test_accuracy,
            "images": self.test_image_count,
            "has_training_record": self.has_training_record,
            "previous_name": self.previous_model_name,
            "summary_version": self.summary_version,
            "card_sha256": self.card_sha256,
            "headline": self.headline,
        }

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        return cls(
            decision=stored["decision"],
            reason=stored["reason"],
            decision_key=stored["key"],
            is_pinned=stored["held"],
            model_name=stored["name"],
            sha256=stored["sha256"],
            test_accuracy=stored["accuracy"],
            test_image_count=stored["images"],
            previous_model_name=stored["previous_name"],
            headline=tuple((label, text) for label, text in stored["headline"]),
            # Format version 2 lacks these keys.
            reason_code=stored.get("reason_code", ""),
            has_training_record=stored.get("has_training_record", True),
            summary_version=stored.get("summary_version", 0),
            card_sha256=stored.get("card_sha256", ""),
        )


def format_current_time() -> str:
    """Return the UTC time in ISO 8601, which sorts chronologically as a string."""
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def encode_release_record(record: ReleaseRecord) -> bytes:
    return json.dumps(record.to_dict(), indent=1).encode()


def parse_release_record(content: bytes) -> ReleaseRecord | None:
    """Return the record in `content`, or None if it is corrupt. A newer format version raises."""
    try:
        stored = json.loads(content)
        check_format_version(RECORD_FILE, stored["version"], FORMAT_VERSION)
        return ReleaseRecord.from_dict(stored)
    except ValueError, LookupError, TypeError:
        return None


def load_release_record() -> ReleaseRecord:
    """Read release.json, or return an empty record if it does not exist.

    Raises:
        StillhouseError: If the file is corrupt or has a newer format version.
    """
    record = (
        parse_release_record(RECORD_FILE.read_bytes()) if RECORD_FILE.exists() else ReleaseRecord()
    )
    if record is None:
        raise StillhouseError(
            f"{RECORD_FILE} is corrupt. `stillhouse run` restores it.",
            reason="corrupt_release_record",
        )
    return record


def recover_release_record() -> ReleaseRecord:
    """Read release.json. If it is missing or corrupt, take the name and the pin from the history.

    A recovered record has no decision, so the next run makes one.
    """
    record = parse_release_record(read_optional_file(RECORD_FILE))
    if record:
        return record
    rows = load_history()
    if not rows or not MODEL_FILE.exists():
        return ReleaseRecord()
    pin_decisions = [row["decision"] for row in rows if row["decision"] in ("chosen", "lifted")]
    return ReleaseRecord(
        is_pinned=pin_decisions[-1:] == ["chosen"],
        model_name=rows[-1]["model"],
        sha256=compute_champion_sha256(),
    )


def load_history() -> list[HistoryRow]:
    """Return the rows of history.csv by column name, oldest first."""
    return parse_history(read_optional_file(HISTORY_FILE))


def build_history_row(record: ReleaseRecord, candidate_name: str, change: str) -> HistoryRow:
    """Describe the decision `record`; `change` compares its model with the one that it replaces."""
    row = {
        "time": format_current_time(),
        "decision": record.decision,
        "model": record.model_name,
        "test_accuracy": "" if record.test_accuracy is None else f"{record.test_accuracy:.4f}",
        "test_images": str(record.test_image_count),
        "candidate": candidate_name,
        "reason": record.reason,
        "has_training_record": str(record.has_training_record).lower() if record.sha256 else "",
        "change": change,
    }
    return {column: escape_csv_formula(cell) for column, cell in row.items()}


def compute_champion_sha256() -> str:
    """Return the SHA-256 of model.onnx, or an empty string if nothing is released."""
    return compute_sha256(MODEL_FILE) if MODEL_FILE.exists() else ""


def is_release_intact() -> bool:
    """Return whether release.json is readable, and model.onnx is the file that it describes."""
    record = parse_release_record(read_optional_file(RECORD_FILE))
    return record is not None and record.sha256 == compute_champion_sha256()


def read_optional_file(path: Path) -> bytes:
    """Return the content of `path`, which is empty if the file does not exist."""
    return path.read_bytes() if path.exists() else b""


def write_release_files(files: Mapping[Path, bytes | None]) -> None:
    """Replace files of release/ in one atomic step; None deletes a file.

    Every change to that directory goes through this function. It also moves the training manifests
    of format version 2 out of it.
    """
    changes: dict[str, bytes | None] = {}
    if LEGACY_MANIFEST_DIRECTORY.exists():
        for manifest_file in LEGACY_MANIFEST_DIRECTORY.glob("*.safetensors"):
            destination = MANIFEST_DIRECTORY / manifest_file.name
            if not destination.exists():
                write_bytes_atomically(destination, manifest_file.read_bytes())
        logger.info("Moved %s to %s.", LEGACY_MANIFEST_DIRECTORY, MANIFEST_DIRECTORY)
        changes[LEGACY_MANIFEST_DIRECTORY.name] = None
    # Where the step cannot be atomic, a record that is renamed last reveals an interruption.
    for path in sorted(files, key=lambda path: path == RECORD_FILE):
        if files[path] != (path.read_bytes() if path.exists() else None):
            changes[str(path.relative_to(paths.RELEASE_DIRECTORY))] = files[path]
    if changes:
        update_directory(paths.RELEASE_DIRECTORY, changes)
