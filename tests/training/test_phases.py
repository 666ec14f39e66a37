"""Every phase of the teacher and soft-label stages reports numbered progress."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import pytest
import timm
from safetensors.torch import save_file
from support.synthetic import SOFT_LABELS_CONFIG, TEACHER_CONFIG, make_striped_dataset

from stillhouse.config.training import TeacherConfig
from stillhouse.models.feature_cache import FeatureCache
from stillhouse.training.soft_labels import generate_soft_labels
from stillhouse.training.teachers import train_teacher
from stillhouse.utils import progress


@pytest.fixture
def read_progress(monkeypatch, capsys):
    """A function that returns the completed fractions that were reported, by label."""
    monkeypatch.setenv(progress.PROGRESS_RELAY_ENV, "1")
    monkeypatch.setattr(progress, "RELAY_INTERVAL_SECONDS", 0)

    def parse_relay_lines():
        fractions_by_label = defaultdict(list)
        for line in capsys.readouterr().err.splitlines():
            if line.startswith(progress.PROGRESS_PREFIX):
                _, completed, total, text = line.split(" ", 3)
                label = text[: text.index(")") + 1]  # without the remaining time
                fractions_by_label[label].append(int(completed) / int(total))
        return fractions_by_label

    return parse_relay_lines


def assert_phases_run_from_zero_to_one(fractions_by_label, expected_labels):
    assert list(fractions_by_label) == expected_labels
    for fractions in fractions_by_label.values():
        assert fractions == sorted(fractions)
        assert (fractions[0], fractions[-1]) == (0, 1)
        assert fractions.count(1) == 1


def test_teacher_reports_each_phase(read_progress, striped_dataset, cpu_context):
    train_teacher(replace(TEACHER_CONFIG, seeds=(0, 1)), striped_dataset, cpu_context)

    expected_labels = [
        "teacher, phase 1 of 3 (training)",
        "teacher, phase 2 of 3 (scoring and calibration)",
        "teacher, phase 3 of 3 (finding label errors)",
    ]
    assert_phases_run_from_zero_to_one(read_progress(), expected_labels)


def test_frozen_teacher_reports_each_phase(read_progress, cpu_context, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    weights_path = Path("custom/teacher/random.safetensors")
    weights_path.parent.mkdir(parents=True)
    save_file(timm.create_model("test_resnet").state_dict(), weights_path)
    config = TeacherConfig(
        architecture="timm:test_resnet",
        weights=weights_path.as_posix(),
        frozen="all",
        widths=(8,),
        epochs=1,
        views=1,
    )
    dataset = make_striped_dataset((128, 20, 20, 0), (32, 32, 3))

    train_teacher(config, dataset, cpu_context, feature_cache=FeatureCache(Path("cache.db"), ""))

    expected_labels = [
        "teacher, phase 1 of 4 (backbone features)",
        "teacher, phase 2 of 4 (training)",
        "teacher, phase 3 of 4 (scoring and calibration)",
        "teacher, phase 4 of 4 (finding label errors)",
    ]
    assert_phases_run_from_zero_to_one(read_progress(), expected_labels)


@pytest.mark.parametrize(
    ("feature_count", "expected_phases"),
    [
        (0, ["1 of 2 (training images and views)", "2 of 2 (held-out images)"]),
        (
            8,
            [
                "1 of 3 (PCA of the features)",
                "2 of 3 (training images and views)",
                "3 of 3 (held-out images)",
            ],
        ),
    ],
)
def test_soft_labelling_reports_each_phase(
    feature_count, expected_phases, teacher_fn, read_progress, striped_dataset, cpu_context
):
    config = replace(SOFT_LABELS_CONFIG, features=feature_count)

    generate_soft_labels(teacher_fn, "teacher", striped_dataset, config, cpu_context)

    expected_labels = [f"soft labels, phase {phase}" for phase in expected_phases]
    assert_phases_run_from_zero_to_one(read_progress(), expected_labels)
