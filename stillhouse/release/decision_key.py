"""The inputs of a run's release decision, and their hash.

An idle run only compares the hash, so this module must stay quick to import.
"""

import hashlib
import json
from pathlib import Path
from typing import NamedTuple

from stillhouse.config.data import DataConfig, is_descriptor
from stillhouse.config.schema import PipelineConfig, ReportConfig
from stillhouse.release.registry import ReleaseRecord, compute_champion_sha256
from stillhouse.utils import paths
from stillhouse.utils.hashing import compute_cache_key, compute_sha256


class RunCandidate(NamedTuple):
    """The model that the report stage selected."""

    filename: str  # in models/
    gate_failure_text: str  # empty if it passes the quality gate
    gate_failure_codes: list[str]


def load_run_candidate() -> RunCandidate:
    """Read the candidate from reports/metrics.json."""
    metrics = json.loads(paths.METRICS_FILE.read_text())
    if "refused" not in metrics:
        return RunCandidate(metrics["recommended"]["file"], "", [])
    refused = metrics["refused"]
    failure_codes = refused.get("reason_codes", ["unspecified"])  # 0.2.0 did not write them
    return RunCandidate(refused["file"], refused["reason"], failure_codes)


def compute_decision_key(config: PipelineConfig, champion_sha256: str) -> str:
    """Hash the candidate, its gate failures, the dataset, the `report` section and the champion.

    Neither the wording of a message nor an unset option is part of the key.
    """
    candidate = load_run_candidate()
    options = _get_report_options(config.report)
    return compute_cache_key(
        paths.MODELS_DIRECTORY / candidate.filename,
        candidate.gate_failure_codes,
        _read_dataset_fingerprint(),
        {key: value for key, value in options.items() if value is not None},
        champion_sha256,
    )


def is_decision_current(record: ReleaseRecord, config: PipelineConfig) -> bool:
    """Return whether `record` is a run's decision on the workspace's current results."""
    if record.decision_key == compute_decision_key(config, compute_champion_sha256()):
        return True
    return _matches_legacy_key(record, config)


def compute_label_settings_key(config: DataConfig) -> str:
    """Hash the settings that determine which classes the source has, and each image's label."""
    source_path = Path(config.source)
    descriptor = source_path if is_descriptor(config.source) and source_path.is_file() else None
    source = config.source.rstrip("/")
    return compute_cache_key(source, descriptor, config.table, config.column, config.pattern)


def _get_report_options(config: ReportConfig) -> dict[str, object]:
    return {
        "confidence": config.confidence,
        "min_accuracy": config.min_accuracy,
        "min_recall": config.min_recall,
        "max_bytes": config.max_bytes,
        "max_multiply_adds": config.max_multiply_adds,
    }


def _read_dataset_fingerprint() -> str:
    # Reading the one value directly avoids importing NumPy and loading the dataset.
    return json.loads((paths.PREPARED_DIRECTORY / "about.json").read_text())["fingerprint"]


def _matches_legacy_key(record: ReleaseRecord, config: PipelineConfig) -> bool:
    """Recognize a key written by 0.2.0, so that an upgrade alone causes no new decision.

    That version hashed the Python representation of a list, which is reconstructed here. The list
    included the gate's message in that version's wording, which survives in `record.reason`.
    """
    candidate = load_run_candidate()
    if bool(candidate.gate_failure_text) != (record.decision == "refused"):
        return False
    gate_failure_text = ""
    if record.decision == "refused":
        _, _, reason_suffix = record.reason.partition(f"The best is {candidate.filename}, but ")
        gate_failure_text = reason_suffix.removesuffix(".")

    report = config.report
    items = [
        repr(compute_sha256(paths.MODELS_DIRECTORY / candidate.filename)),
        repr(gate_failure_text),
        repr(_read_dataset_fingerprint()),
        f"Report(confidence={report.confidence}, min_accuracy={report.min_accuracy}, "
        f"min_recall={report.min_recall}, max_bytes={report.max_bytes}, "
        f"max_multiply_adds={report.max_multiply_adds})",
        repr(compute_champion_sha256()),
    ]
    legacy_text = f"[{', '.join(items)}]"
    return record.decision_key == hashlib.sha256(legacy_text.encode()).hexdigest()
