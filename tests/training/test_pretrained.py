"""The photos preset with a real pretrained network, which is downloaded by name."""

import logging
import shutil
from contextlib import chdir
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support.scenes import write_shape_images

import stillhouse
from stillhouse.artifacts.predictions import get_predictions_path, load_predictions
from stillhouse.artifacts.prepared import load_prepared_dataset
from stillhouse.config.editing import apply_overrides
from stillhouse.config.loading import load_config
from stillhouse.models.devices import resolve_device
from stillhouse.models.feature_cache import FeatureCache
from stillhouse.models.weights import resolve_weights_path
from stillhouse.release import registry
from stillhouse.release.promotion import promote_candidate
from stillhouse.tasks.export import run_export
from stillhouse.tasks.fetch import run_fetch
from stillhouse.tasks.prepare import run_prepare
from stillhouse.tasks.report import run_report
from stillhouse.tasks.soft_labels import run_soft_labels
from stillhouse.tasks.student import run_student
from stillhouse.tasks.teacher import run_teacher
from stillhouse.training import teachers, trainer
from stillhouse.utils import paths
from stillhouse.utils.errors import StillhouseError
from stillhouse.utils.transaction import FileTransaction
from stillhouse.workspace.creation import create_workspace
from stillhouse.workspace.pins import add_missing_pins

pytestmark = pytest.mark.slow

NETWORK = "timm:mobilenetv3_small_050.lamb_in1k"
OVERRIDES = [
    f"teacher={{architecture: '{NETWORK}', size: 64, taps: [], widths: [32], epochs: 1, views: 1}}",
    "soft_labels={views: 1, features: 8}",
    "students.mobile=null",
    f"students.micro={{architecture: '{NETWORK}', size: 48, widths: [32], epochs: 1}}",
]


def run_stages_through_soft_labels(config):
    for run_stage in (run_fetch, run_prepare, run_teacher, run_soft_labels):
        run_stage(config)


@pytest.fixture(scope="module")
def photo_workspace_template(tmp_path_factory):
    root = tmp_path_factory.mktemp("photos") / "workspace"
    source = write_shape_images(root / "shapes", {"disc": 200, "cross": 14})
    messages = create_workspace(root, str(source))
    assert any(message.startswith("Preset: photos") for message in messages)
    with chdir(root), pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("stillhouse.utils.resources.get_cpu_count", lambda: 1)
        with FileTransaction() as transaction:
            add_missing_pins(apply_overrides(OVERRIDES, transaction), transaction)
            transaction.commit()
        config = load_config()
        run_stages_through_soft_labels(config)
        run_student(config, "micro")
        for model_name in ("teacher", "micro"):
            run_export(config, model_name)
        run_report(config)
        promote_candidate(config)
    return root


@pytest.fixture(autouse=True)
def photo_dataset(photo_workspace_template, tmp_path, monkeypatch):
    """Change to a copy of the finished workspace, and return its prepared dataset."""
    monkeypatch.chdir(shutil.copytree(photo_workspace_template, tmp_path / "workspace"))
    monkeypatch.setattr("stillhouse.utils.resources.get_cpu_count", lambda: 1)
    monkeypatch.setattr("stillhouse.data.sources.listing.STABLE_AGE_SECONDS", 0)
    return load_prepared_dataset(paths.PREPARED_DIRECTORY)


def test_released_model_learns_the_rare_class():
    source = write_shape_images(Path("new"), {"disc": 20, "cross": 20}, first_index=500)

    evaluation = stillhouse.evaluate(registry.MODEL_FILE, source)

    assert evaluation.classes["cross"].recall > 0.6
    assert evaluation.accuracy > 0.8


def test_model_card_states_the_licence_of_the_pretrained_weights():
    card = registry.CARD_FILE.read_text()

    assert "licence apache-2.0" in card


@pytest.mark.parametrize("file_name", ["micro.onnx", "micro.safetensors", "teacher.onnx"])
def test_offline_predictions_on_source_files_match_the_stored_predictions(
    file_name, photo_dataset, monkeypatch
):
    monkeypatch.setattr("huggingface_hub.hf_hub_download", None)
    stored = load_predictions(get_predictions_path(Path(file_name).stem))[0]
    expected = np.array(photo_dataset.classes)[stored.test_logits.argmax(1)].tolist()
    test_image_names = photo_dataset.image_names[photo_dataset.get_indices("test")]

    predictions = stillhouse.predict(paths.MODELS_DIRECTORY / file_name, "shapes")

    label_by_id = {prediction.id: prediction.label for prediction in predictions}
    assert [label_by_id[name] for name in test_image_names] == expected


def test_feature_cache_computes_only_new_images_and_changes_no_output(monkeypatch):
    caches = []
    initialize_cache = FeatureCache.__init__

    def record_cache(cache, *args, **kwargs):
        initialize_cache(cache, *args, **kwargs)
        caches.append(cache)

    def compute_outputs():
        run_stages_through_soft_labels(load_config())
        return paths.TEACHER_FILE.read_bytes(), paths.SOFT_LABELS_FILE.read_bytes()

    monkeypatch.setattr(FeatureCache, "__init__", record_cache)
    write_shape_images(Path("shapes"), {"disc": 5}, first_index=300)

    warm_outputs = compute_outputs()
    warm_miss_count = sum(cache.miss_count for cache in caches)
    paths.FEATURE_CACHE_FILE.unlink()
    cold_outputs = compute_outputs()

    assert 5 <= warm_miss_count <= 12
    assert warm_outputs == cold_outputs


def test_backbone_runs_only_in_the_first_phase(photo_dataset, monkeypatch, capsys, caplog):
    caplog.set_level(logging.INFO, "stillhouse")
    monkeypatch.setattr("stillhouse.utils.progress.LOG_INTERVAL_SECONDS", 0)
    cache = FeatureCache(Path("empty.db"), "")
    miss_counts_before_training = []

    def record_miss_count(*args, **kwargs):
        miss_counts_before_training.append(cache.miss_count)
        return trainer.train_models(*args, **kwargs)

    monkeypatch.setattr(teachers, "train_models", record_miss_count)
    config = load_config().teacher

    teachers.train_teacher(config, photo_dataset, resolve_device("cpu"), feature_cache=cache)

    assert miss_counts_before_training == [cache.miss_count]
    assert cache.miss_count >= len(photo_dataset.samples)
    assert "phase 1 of 4 (backbone features): 100%" in capsys.readouterr().err


def test_weights_that_do_not_match_the_pin_are_rejected():
    config = load_config().teacher
    config = replace(config, pin=f"{config.timm_name}@{'0' * 64}")

    with pytest.raises(StillhouseError, match="pin") as error:
        resolve_weights_path(config, paths.CUSTOM_TEACHER_DIRECTORY)

    assert error.value.reason == "weights_pin_mismatch"


def test_failed_download_suggests_training_from_scratch(monkeypatch):
    monkeypatch.setattr("huggingface_hub.hf_hub_download", None)

    with pytest.raises(StillhouseError, match="from scratch") as error:
        resolve_weights_path(load_config().teacher, paths.CUSTOM_TEACHER_DIRECTORY)

    assert error.value.reason == "weights_download_failed"
