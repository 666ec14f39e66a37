"""One tiny dataset and its trained models, for the tests of the library and of single stages.

Fixtures import what they need, so that collecting one test file loads only that file's imports.
"""

import shutil
import sys
import tarfile
from contextlib import chdir
from dataclasses import replace
from pathlib import Path

import pytest

pytest_plugins = ["support.browser", "support.served", "support.sources"]

FIXTURES_DIRECTORY = Path(__file__).parent / "fixtures"
SLOW_FIXTURES = {"server", "serverless_workspace"}


def pytest_collection_modifyitems(items):
    """Mark the tests that need DVC or Prefect processes as slow; `make test-fast` skips them.

    Files with slow tests run first, so that the quick files balance the workers' load at the end.
    """
    for item in items:
        if SLOW_FIXTURES.intersection(item.fixturenames):
            item.add_marker("slow")
    slow_files = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: item.path not in slow_files)


def pytest_collection_finish():
    """Limit torch to one thread, since the test workers already occupy the CPU cores."""
    if "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(1)


def restrict_stages_to_one_cpu(monkeypatch):
    monkeypatch.setenv("STILLHOUSE_DEVICE", "cpu")
    monkeypatch.setattr("stillhouse.utils.resources.get_cpu_count", lambda: 1)


@pytest.fixture(scope="session")
def cpu_context():
    import torch

    from stillhouse.models.devices import DeviceContext

    return DeviceContext(torch.device("cpu"))


@pytest.fixture(scope="session")
def small_config():
    from support.synthetic import SOFT_LABELS_CONFIG, STUDENT_CONFIG, TEACHER_CONFIG

    from stillhouse.config.data import DataConfig
    from stillhouse.config.schema import PipelineConfig, ReportConfig

    students = {
        "flat": replace(STUDENT_CONFIG, seeds=(3, 1)),
        "conv": replace(STUDENT_CONFIG, architecture="cnn", widths=(4, 8)),
    }
    return PipelineConfig(
        data=DataConfig(name="stripes", source="images", unlabelled="none"),
        convert={},
        teacher=TEACHER_CONFIG,
        soft_labels=SOFT_LABELS_CONFIG,
        students=students,
        report=ReportConfig(),
    )


@pytest.fixture(scope="session")
def _stage_outputs_directory(tmp_path_factory, small_config):
    from support.synthetic import make_striped_dataset

    from stillhouse.artifacts.prepared import save_prepared_dataset
    from stillhouse.tasks.export import run_export
    from stillhouse.tasks.report import run_report
    from stillhouse.tasks.soft_labels import run_soft_labels
    from stillhouse.tasks.student import run_student
    from stillhouse.tasks.teacher import run_teacher
    from stillhouse.utils import paths

    directory = tmp_path_factory.mktemp("stage-outputs")
    dataset = replace(
        make_striped_dataset(),
        # Names that need escaping in HTML, CSV, ASCII and matplotlib's math text.
        classes=["<script>alert(1)</script>", "=1+1", "naïve", "$x^$"],
        notes=["A note."],
        unreadable={"x.png": "cut"},
    )
    with chdir(directory), pytest.MonkeyPatch.context() as monkeypatch:
        restrict_stages_to_one_cpu(monkeypatch)
        save_prepared_dataset(dataset, paths.PREPARED_DIRECTORY)
        run_teacher(small_config)
        run_soft_labels(small_config)
        for student_name in small_config.students:
            run_student(small_config, student_name)
        for model_name in ("teacher", *small_config.students):
            run_export(small_config, model_name)
        run_report(small_config)
    return directory


@pytest.fixture
def prepared_dataset(_stage_outputs_directory, tmp_path, monkeypatch):
    """Change to a copy of a directory where teacher to report have run; return its dataset."""
    from stillhouse.artifacts.prepared import load_prepared_dataset
    from stillhouse.utils import paths

    monkeypatch.chdir(shutil.copytree(_stage_outputs_directory, tmp_path / "stage-outputs"))
    restrict_stages_to_one_cpu(monkeypatch)
    return load_prepared_dataset(paths.PREPARED_DIRECTORY)


@pytest.fixture
def legacy_workspace(tmp_path, monkeypatch, request):
    """Change to a workspace of an earlier release: 0.1.0, or the indirect parameter."""
    version = getattr(request, "param", "0.1.0")
    root = tmp_path / "legacy"
    with tarfile.open(FIXTURES_DIRECTORY / f"workspace-{version}.tar.xz") as archive:
        archive.extractall(root, filter="data")
    monkeypatch.chdir(root)
    return root
