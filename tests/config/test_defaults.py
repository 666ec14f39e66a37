"""The params.yaml and the presets that ship with Stillhouse."""

import runpy
from pathlib import Path

import pytest
from support.synthetic import make_striped_dataset

from stillhouse.config.loading import load_config
from stillhouse.models.architectures import build_network
from stillhouse.models.classifier import Classifier
from stillhouse.sweep.grid import expand_grid
from stillhouse.training.builders import build_model_spec
from stillhouse.workspace.creation import create_workspace

REPOSITORY_ROOT = Path(__file__).parents[2]
DEFAULT_CONFIG = load_config(REPOSITORY_ROOT / "params.yaml")
PRESET_NAMES = sorted(path.stem for path in REPOSITORY_ROOT.glob("examples/*.yaml"))


def test_benchmarks_use_the_default_configs():
    benchmark_globals = runpy.run_path(REPOSITORY_ROOT / "benchmarks/defaults.py")

    assert benchmark_globals["TEACHER"] == DEFAULT_CONFIG.teacher
    assert benchmark_globals["SOFT_LABELS"] == DEFAULT_CONFIG.soft_labels
    assert benchmark_globals["STUDENTS"] == DEFAULT_CONFIG.students


def test_default_students_have_the_documented_parameter_counts():
    dataset = make_striped_dataset((20, 1, 1, 0), image_shape=(28, 28, 1), class_count=10)

    parameter_counts = {}
    for name, student_config in DEFAULT_CONFIG.students.items():
        model_spec = build_model_spec(student_config, dataset, Path())
        model = Classifier(model_spec, [build_network(model_spec)])
        parameter_counts[name] = model.count_parameters()

    assert parameter_counts.keys() == {"tiny-cnn", "tiny-mlp", "wide-mlp"}
    assert parameter_counts["tiny-cnn"] <= 6000
    assert parameter_counts["tiny-mlp"] == 785 * 30 + 31 * 40
    assert parameter_counts["wide-mlp"] == 785 * 800 + 801 * 810


@pytest.mark.parametrize("preset", PRESET_NAMES)
def test_preset_creates_a_valid_config(preset, tmp_path):
    create_workspace(tmp_path, preset=preset)

    config = load_config(tmp_path / "params.yaml")
    trials = expand_grid(config) if config.sweep else None

    assert (config == DEFAULT_CONFIG) == (preset == "digits")
    assert trials != []
