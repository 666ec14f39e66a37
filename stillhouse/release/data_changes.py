"""Detection of changes to the source that look like an accident, such as an interrupted sync.

The labels of each run are compared with a baseline: those of the last run that was not blocked.
"""

import json
import logging
from base64 import b64decode, b64encode
from collections import Counter
from typing import NamedTuple

import numpy as np

from stillhouse.artifacts.prepared import PreparedDataset
from stillhouse.config.data import DataConfig
from stillhouse.config.schema import ReportConfig
from stillhouse.data.codec.strings import format_truncated_list
from stillhouse.data.manifest_paths import MANIFEST_DIRECTORY
from stillhouse.evaluation.gate import list_gate_failures
from stillhouse.release.decision_key import compute_label_settings_key
from stillhouse.release.evaluated_model import EvaluatedModel
from stillhouse.release.registry import read_optional_file
from stillhouse.utils.atomic import write_bytes_atomically
from stillhouse.utils.errors import check_format_version

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
BASELINE_FILE = MANIFEST_DIRECTORY / "labels.json"

# A class has vanished if at most this fraction of its images is left to train on.
MAX_VANISHED_FRACTION = 0.1
# Relabelling is excessive from either fraction of the images that both datasets have, provided
# that at least `MIN_RELABELLED_IMAGES` images are affected.
MIN_RELABELLED_FRACTION = 0.1
MIN_RELABELLED_CLASS_FRACTION = 0.5
MIN_RELABELLED_IMAGES = 5

_DIGEST_DTYPE = "<u8"

type DigestsByClass = dict[str, set[int]]


class DataChange(NamedTuple):
    reason_code: str  # "classes_vanished" or "labels_changed"
    message: str  # a clause, such as "1 of 3 classes vanished: cat (150 images, now 0)"


class _Baseline(NamedTuple):
    settings_key: str
    digests_by_class: DigestsByClass


def find_data_changes(champion: EvaluatedModel, is_pinned: bool) -> list[DataChange]:
    """Return the changes to the champion's current dataset that no edit of params.yaml explains."""
    current = _group_digests_by_class(champion.dataset)
    # Intact validation and test directories must not hide an emptied training directory.
    holdout_indices = champion.dataset.get_indices("validation", "test")
    holdout_digests = set(champion.dataset.get_image_hashes(holdout_indices).tolist())
    trainable = _exclude_digests(current, holdout_digests)
    baseline = _load_baseline()
    if baseline is None:
        return [] if is_pinned else _infer_changes(champion, trainable)
    if baseline.settings_key != compute_label_settings_key(champion.data_config):
        return []
    changes = [
        _find_vanished_classes(
            _exclude_digests(baseline.digests_by_class, holdout_digests), trainable
        ),
        _find_relabelled_images(baseline.digests_by_class, current),
    ]
    return [change for change in changes if change]


def save_label_baseline(dataset: PreparedDataset, data_config: DataConfig) -> None:
    """Make `dataset` the one with which later runs are compared."""
    stored = {
        "version": FORMAT_VERSION,
        "settings": compute_label_settings_key(data_config),
        "digests": {
            name: b64encode(np.array(sorted(digests), _DIGEST_DTYPE).tobytes()).decode()
            for name, digests in _group_digests_by_class(dataset).items()
        },
    }
    content = json.dumps(stored, indent=1).encode()
    if content != read_optional_file(BASELINE_FILE):
        write_bytes_atomically(BASELINE_FILE, content)


def _load_baseline() -> _Baseline | None:
    if not BASELINE_FILE.exists():
        return None
    try:
        stored = json.loads(BASELINE_FILE.read_bytes())
        check_format_version(BASELINE_FILE, stored["version"], FORMAT_VERSION)
        digests_by_class = {
            name: set(np.frombuffer(b64decode(text), _DIGEST_DTYPE).tolist())
            for name, text in stored["digests"].items()
        }
        return _Baseline(stored["settings"], digests_by_class)
    except ValueError, LookupError, TypeError:
        logger.warning("Ignored %s, which is corrupt.", BASELINE_FILE)
        return None


def _group_digests_by_class(dataset: PreparedDataset) -> DigestsByClass:
    """Group by the source's labels, which `data.labels` and the splits do not affect."""
    labels = dataset.samples.labels if dataset.source_labels is None else dataset.source_labels
    assert labels is not None
    digests_by_class = {
        name: set(dataset.get_image_hashes(np.flatnonzero(labels == label)).tolist())
        for label, name in enumerate(dataset.classes)
    }
    return {name: digests for name, digests in digests_by_class.items() if digests}


def _exclude_digests(digests_by_class: DigestsByClass, excluded: set[int]) -> DigestsByClass:
    remaining = {name: digests - excluded for name, digests in digests_by_class.items()}
    return {name: digests for name, digests in remaining.items() if digests}


def _find_vanished_classes(baseline: DigestsByClass, current: DigestsByClass) -> DataChange | None:
    descriptions = [
        f"{name} ({len(digests):,} images, now {current_count:,})"
        for name, digests in baseline.items()
        if (current_count := len(current.get(name, ()))) <= MAX_VANISHED_FRACTION * len(digests)
    ]
    return _describe_vanished_classes(descriptions, len(baseline))


def _describe_vanished_classes(descriptions: list[str], class_count: int) -> DataChange | None:
    if not descriptions:
        return None
    return DataChange(
        "classes_vanished",
        f"{len(descriptions):,} of {class_count:,} classes vanished: "
        f"{format_truncated_list(descriptions)}",
    )


def _find_relabelled_images(baseline: DigestsByClass, current: DigestsByClass) -> DataChange | None:
    current_classes = {digest: name for name, digests in current.items() for digest in digests}
    transitions: Counter[tuple[str, str]] = Counter()
    known_count = 0
    is_class_relabelled = False
    for name, digests in baseline.items():
        known_digests = {digest for digest in digests if digest in current_classes}
        moved_digests = sorted(known_digests - current.get(name, set()))
        transitions.update((name, current_classes[digest]) for digest in moved_digests)
        known_count += len(known_digests)
        class_limit = max(MIN_RELABELLED_IMAGES, MIN_RELABELLED_CLASS_FRACTION * len(known_digests))
        is_class_relabelled |= len(moved_digests) >= class_limit

    limit = max(MIN_RELABELLED_IMAGES, MIN_RELABELLED_FRACTION * known_count)
    if transitions.total() < limit and not is_class_relabelled:
        return None
    descriptions = [
        f"{count:,} from {old} to {new}" for (old, new), count in transitions.most_common()
    ]
    return DataChange(
        "labels_changed",
        f"{transitions.total():,} of {known_count:,} known images changed label: "
        f"{format_truncated_list(descriptions)}",
    )


def _infer_changes(champion: EvaluatedModel, current: DigestsByClass) -> list[DataChange]:
    """Without a baseline, as after an upgrade, use the champion as a record of the earlier labels.

    It passed the quality gate on them, so it had no class with zero recall.
    """
    if champion.is_trained_on_current_dataset:
        return []
    model_classes = champion.predictor.classes
    vanished_classes = [name for name in model_classes if name not in current]
    if change := _describe_vanished_classes(vanished_classes, len(model_classes)):
        return [change]
    indices = champion.select_known_classes(champion.dataset.get_indices("validation"))
    failures = list_gate_failures(champion.compute_metrics(indices), 0, None, ReportConfig())
    return [
        DataChange("labels_changed", f"the labels contradict the released model, as {message}")
        for reason, message in failures
        if reason == "zero_recall"
    ]
