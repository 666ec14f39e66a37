"""The thresholds from which a change of the source blocks a release."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from stillhouse.artifacts.dataset import SPLIT_NAMES, Split
from stillhouse.artifacts.prepared import PreparedDataset
from stillhouse.config.data import DataConfig
from stillhouse.release.data_changes import find_data_changes, save_label_baseline

DATA_CONFIG = DataConfig(source="images", unlabelled="none")
CLASS_COUNT = 50
DIGESTS = np.arange(1000, dtype=np.uint64)
LABELS = np.arange(1000) // 20  # 20 images per class


def make_dataset(digests, labels):
    samples = Split(np.empty((len(labels), 1, 1, 1), np.uint8), labels, digests, digests=digests)
    classes = [f"class-{label}" for label in range(CLASS_COUNT)]
    return PreparedDataset(classes, samples, np.zeros(len(labels), np.int8), {}, "crop", [], {})


def list_reason_codes(digests, labels, data_config=DATA_CONFIG):
    champion = SimpleNamespace(dataset=make_dataset(digests, labels), data_config=data_config)
    return [change.reason_code for change in find_data_changes(champion, is_pinned=False)]


@pytest.fixture(autouse=True)
def baseline(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_label_baseline(make_dataset(DIGESTS, LABELS), DATA_CONFIG)


@pytest.mark.parametrize(
    ("removed_count", "expected_codes"),
    [(10, []), (19, ["classes_vanished"]), (20, ["classes_vanished"])],
)
def test_class_vanishes_when_almost_all_its_images_do(removed_count, expected_codes):
    reason_codes = list_reason_codes(DIGESTS[removed_count:], LABELS[removed_count:])

    assert reason_codes == expected_codes


@pytest.mark.parametrize(
    ("relabelled", "expected_codes"),
    [
        (slice(0, None, 25), []),
        (slice(0, None, 5), ["labels_changed"]),
        (slice(0, 12), ["labels_changed"]),
    ],
    ids=["a few corrections", "a fifth of all", "most of one class"],
)
def test_only_many_relabelled_images_are_a_change(relabelled, expected_codes):
    labels = LABELS.copy()
    labels[relabelled] = (labels[relabelled] + 1) % CLASS_COUNT

    reason_codes = list_reason_codes(DIGESTS, labels)

    assert reason_codes == expected_codes


def test_class_vanishes_when_only_its_test_images_remain():
    dataset = make_dataset(DIGESTS[15:], LABELS[15:])
    dataset.split_ids[:5] = SPLIT_NAMES.index("test")
    champion = SimpleNamespace(dataset=dataset, data_config=DATA_CONFIG)

    (change,) = find_data_changes(champion, is_pinned=False)

    assert change.reason_code == "classes_vanished"
    assert "class-0 (" in change.message


def test_new_images_are_no_change():
    reason_codes = list_reason_codes(DIGESTS + 1000, LABELS)

    assert reason_codes == []


@pytest.mark.parametrize(
    ("setting", "expected_codes"), [({"source": "other"}, []), ({"seed": 1}, ["classes_vanished"])]
)
def test_only_a_setting_that_affects_labels_explains_a_change(setting, expected_codes):
    reason_codes = list_reason_codes(DIGESTS[20:], LABELS[20:], replace(DATA_CONFIG, **setting))

    assert reason_codes == expected_codes
