"""Each stage ends by logging the files that it wrote, with counts."""

import logging
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import pytest
from support.tiny import write_bar_images

from stillhouse.config.data import ConvertConfig


@pytest.fixture
def run_and_get_summary(caplog, monkeypatch):
    """A function that runs a stage and returns the last message that it logged."""

    def run(stage, config, *arguments):
        module = import_module(f"stillhouse.tasks.{stage}")
        # Console logging, if another test has configured it, stops records short of caplog.
        monkeypatch.setattr(module.logger, "handlers", [caplog.handler])
        with caplog.at_level(logging.INFO, module.logger.name):
            getattr(module, f"run_{stage}")(config, *arguments)
        return caplog.messages[-1]

    return run


@pytest.fixture
def local_source_config(small_config, source_workspace):
    write_bar_images(Path("images"), images_per_class=20)
    return replace(small_config, data=replace(small_config.data, unlabelled="none.yaml"))


def test_fetch_logs_its_file_counts(local_source_config, run_and_get_summary):
    summary = run_and_get_summary("fetch", local_source_config)

    assert "data/raw (downloaded files: 0" in summary
    assert "local files listed: 60" in summary


def test_prepare_logs_splits_classes_and_shape(local_source_config, run_and_get_summary):
    run_and_get_summary("fetch", local_source_config)

    summary = run_and_get_summary("prepare", local_source_config)

    for fragment in ("data/prepared", " train", " validation", " test", "3 classes", "12×12×1"):
        assert fragment in summary


def test_soft_labels_logs_images_views_and_classes(
    prepared_dataset, small_config, run_and_get_summary
):
    image_count = len(prepared_dataset.get_indices("train", "unlabelled"))

    summary = run_and_get_summary("soft_labels", small_config)

    assert f"data/soft_labels.safetensors: logits for {image_count:,} images" in summary
    assert " views" in summary
    assert "4 classes" in summary


@pytest.mark.parametrize(
    ("stage", "arguments", "expected_files"),
    [
        ("convert", ["npz"], ["data/stripes.npz"]),
        ("teacher", [], ["models/teacher.safetensors", "reports/scores/teacher.safetensors"]),
        ("soft_npz", ["3.0"], ["data/stripes_soft_3.0.npz"]),
        ("student", ["conv"], ["models/conv.safetensors", "models/conv-control.safetensors"]),
        ("export", ["conv"], ["models/conv.onnx", "models/conv-control-int8.onnx"]),
        ("report", [], ["reports/report.html", "reports/results.csv", "reports/images.csv"]),
    ],
)
@pytest.mark.usefixtures("prepared_dataset")
def test_stage_logs_its_output_files(
    small_config, run_and_get_summary, stage, arguments, expected_files
):
    config = replace(small_config, convert={"npz": ConvertConfig(to="data/stripes.npz")})

    summary = run_and_get_summary(stage, config, *arguments)

    for file in expected_files:
        assert file in summary
        assert Path(file).is_file()
