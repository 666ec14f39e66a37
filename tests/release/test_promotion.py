"""Release decisions, on real files and real training."""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import chdir
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image
from support.synthetic import SOFT_LABELS_CONFIG, STUDENT_CONFIG, TEACHER_CONFIG

from stillhouse.artifacts.prepared import UNUSED_SPLIT_ID, Caveat, load_prepared_dataset
from stillhouse.artifacts.tensors import load_tensors, save_tensors
from stillhouse.config.data import DataConfig
from stillhouse.config.schema import PipelineConfig, ReportConfig
from stillhouse.data.manifest_paths import MANIFEST_DIRECTORY
from stillhouse.release.accuracy import list_range_contradictions
from stillhouse.release.decision_key import is_decision_current, load_run_candidate
from stillhouse.release.evaluated_model import EvaluatedModel
from stillhouse.release.headline import NO_CHANGE
from stillhouse.release.promotion import (
    accept_data_change,
    pin_model,
    promote_candidate,
    refresh_summary,
    unpin_model,
)
from stillhouse.release.registry import (
    CARD_FILE,
    MODEL_FILE,
    PREVIOUS_MODEL_FILE,
    RECORD_FILE,
    load_history,
    load_release_record,
)
from stillhouse.release.status import load_run_record
from stillhouse.release.summary_key import is_summary_current
from stillhouse.tasks.export import run_export
from stillhouse.tasks.fetch import run_fetch
from stillhouse.tasks.prepare import run_prepare
from stillhouse.tasks.report import run_report
from stillhouse.tasks.soft_labels import run_soft_labels
from stillhouse.tasks.student import run_student
from stillhouse.tasks.teacher import run_teacher
from stillhouse.utils import paths
from stillhouse.utils.errors import StillhouseError

pytestmark = pytest.mark.slow

ACCURATE_STUDENT = STUDENT_CONFIG
WEAK_STUDENT = replace(STUDENT_CONFIG, size=(2, 1))  # too few pixels to locate the bar reliably
UNTRAINABLE_STUDENT = replace(STUDENT_CONFIG, learning_rate=1e-9)


def write_class_images(class_name, bar_index, image_count=150):
    """Write noise images with a bright horizontal bar, whose position identifies the class."""
    rng = np.random.default_rng(bar_index)
    directory = Path("images", class_name)
    directory.mkdir(parents=True)
    for index in range(image_count):
        pixels = rng.integers(0, 170, (12, 12), dtype=np.uint8)
        pixels[4 * bar_index + 1 : 4 * bar_index + 3] += 60
        Image.fromarray(pixels).save(directory / f"{index}.png")


def write_source():
    Path("none").mkdir()
    write_class_images("top", 0)
    write_class_images("middle", 1)


def swap_class_directories():
    for source, destination in (("top", "temp"), ("middle", "top"), ("temp", "middle")):
        Path("images", source).rename(Path("images", destination))


def run_example(arguments):
    """Run Python in release/, and check that ONNX Runtime's telemetry leaves no file behind."""
    home_directory = Path("home").absolute()
    home_directory.mkdir()
    env = {"PATH": os.environ["PATH"], "HOME": str(home_directory)}
    command = [sys.executable, *arguments]
    output = subprocess.check_output(command, cwd=paths.RELEASE_DIRECTORY, env=env, text=True)
    assert not list(home_directory.iterdir())
    return output


def make_config(student=ACCURATE_STUDENT, report=None, **data_options):
    return PipelineConfig(
        data=DataConfig(
            name="bars", source="images", unlabelled="none", validation=0.3, **data_options
        ),
        convert={},
        teacher=TEACHER_CONFIG,
        soft_labels=SOFT_LABELS_CONFIG,
        students={"small": student},
        report=report or ReportConfig(),
    )


def run_pipeline(student=ACCURATE_STUDENT, report=None, **data_options):
    """Run every stage in this process, and return the release decision."""
    config = make_config(student, report, **data_options)
    for run_stage in (run_fetch, run_prepare, run_teacher, run_soft_labels):
        run_stage(config)
    run_student(config, "small")
    for model_name in ("teacher", "small"):
        run_export(config, model_name)
    run_report(config)
    return promote_candidate(config)


def configure_stages(monkeypatch):
    monkeypatch.setenv("STILLHOUSE_DEVICE", "cpu")
    monkeypatch.setattr("stillhouse.utils.resources.get_cpu_count", lambda: 1)
    monkeypatch.setattr("stillhouse.data.sources.listing.STABLE_AGE_SECONDS", 0)


def create_released_workspace(directory, student):
    with chdir(directory), pytest.MonkeyPatch.context() as monkeypatch:
        configure_stages(monkeypatch)
        write_source()
        run_pipeline(student)
    return directory


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    configure_stages(monkeypatch)
    return tmp_path


@pytest.fixture(scope="module")
def _accurate_workspace(tmp_path_factory):
    return create_released_workspace(tmp_path_factory.mktemp("accurate"), ACCURATE_STUDENT)


@pytest.fixture(scope="module")
def _weak_workspace(tmp_path_factory):
    return create_released_workspace(tmp_path_factory.mktemp("weak"), WEAK_STUDENT)


@pytest.fixture
def accurate_release(_accurate_workspace, workspace):
    """Fill the workspace with a first run of `ACCURATE_STUDENT`, and return its decision."""
    shutil.copytree(_accurate_workspace, workspace, dirs_exist_ok=True)
    return load_release_record()


@pytest.fixture
def weak_release(_weak_workspace, workspace):
    """Fill the workspace with a first run of `WEAK_STUDENT`, and return its decision."""
    shutil.copytree(_weak_workspace, workspace, dirs_exist_ok=True)
    return load_release_record()


@pytest.fixture
def champion_without_manifest(accurate_release):
    """Reduce release/ to a model of format version 1, which has no dataset fingerprint."""
    model = onnx.load(MODEL_FILE)
    metadata = {
        entry.key: entry.value for entry in model.metadata_props if entry.key in ("classes", "fit")
    }
    onnx.helper.set_model_props(model, metadata | {"stillhouse_version": "1"})
    shutil.rmtree(paths.RELEASE_DIRECTORY)
    paths.RELEASE_DIRECTORY.mkdir()
    onnx.save(model, MODEL_FILE)


def list_decisions():
    return [row["decision"] for row in load_history()]


def test_first_model_that_passes_the_gate_is_released(weak_release):
    assert (weak_release.decision, weak_release.reason_code) == ("released", "first_release")
    assert "first release" in dict(weak_release.headline)["Change"]


def test_decision_is_current_after_a_run(accurate_release):
    assert is_decision_current(accurate_release, make_config())


def test_nothing_is_released_until_a_model_passes_the_gate():
    write_source()

    refusal = run_pipeline(UNTRAINABLE_STUDENT)

    assert (refusal.decision, refusal.reason_code) == ("refused", "below_gate")
    assert "not_better_than_chance" in load_run_candidate().gate_failure_codes
    assert load_run_candidate().gate_failure_text in refusal.reason
    assert not MODEL_FILE.exists()

    run_pipeline()

    assert list_decisions() == ["refused", "released"]


def test_refusal_keeps_the_champion(accurate_release):
    champion_content = MODEL_FILE.read_bytes()

    record = run_pipeline(UNTRAINABLE_STUDENT)

    assert record.decision == "refused"
    assert MODEL_FILE.read_bytes() == champion_content
    assert "small" in dict(record.headline)["Released"]
    assert "No model from this run passes the quality gate" in paths.REPORT_FILE.read_text()
    assert list_decisions() == ["released", "refused"]


def test_same_model_is_kept(accurate_release):
    record = promote_candidate(make_config())

    assert (record.decision, record.reason_code) == ("kept", "same_model")


def test_better_candidate_replaces_the_champion_and_a_worse_one_does_not(weak_release):
    weak_content = MODEL_FILE.read_bytes()

    upgrade = run_pipeline()

    assert upgrade.reason_code == "candidate_at_least_as_good"
    assert dict(upgrade.headline)["Change"].startswith("up from")
    assert PREVIOUS_MODEL_FILE.read_bytes() == weak_content != MODEL_FILE.read_bytes()

    downgrade = run_pipeline(WEAK_STUDENT)

    assert (downgrade.decision, downgrade.reason_code) == ("kept", "candidate_worse")
    assert PREVIOUS_MODEL_FILE.read_bytes() == weak_content


def test_headline_warns_of_a_small_test_split(accurate_release):
    assert "Warning" in dict(accurate_release.headline)


def test_champion_over_the_current_budget_is_replaced(accurate_release):
    record = run_pipeline(WEAK_STUDENT, ReportConfig(max_multiply_adds=1000))

    assert (record.decision, record.reason_code) == ("released", "champion_below_gate")
    assert "report.max_multiply_adds" in record.reason


def test_champion_without_a_new_class_is_replaced(accurate_release):
    write_class_images("bottom", 2)

    record = run_pipeline()

    assert (record.decision, record.reason_code) == ("released", "champion_missing_classes")
    assert "bottom" in record.reason


@pytest.mark.parametrize(
    ("student", "expected_decision"), [(WEAK_STUDENT, "kept"), (ACCURATE_STUDENT, "released")]
)
def test_champion_is_evaluated_at_its_own_image_size(accurate_release, student, expected_decision):
    record = run_pipeline(student, size=9)

    assert record.decision == expected_decision


def test_comparison_excludes_reencoded_training_images_of_the_champion(accurate_release):
    champion_dataset = load_prepared_dataset(paths.PREPARED_DIRECTORY)
    for path in Path("images").glob("*/*.png"):
        Image.open(path).save(path.with_suffix(".jpg"), quality=90)
        path.unlink()

    record = run_pipeline(WEAK_STUDENT, seed=1)
    dataset = load_prepared_dataset(paths.PREPARED_DIRECTORY)
    indices = dataset.get_indices("validation")
    champion = EvaluatedModel.load(MODEL_FILE, "small.onnx", dataset, make_config().data)
    unseen_indices = champion.get_unseen_indices("validation")

    train_ids = set(champion_dataset["train"].ids)
    expected_indices = [index for index in indices if dataset.samples.ids[index] not in train_ids]
    assert unseen_indices.tolist() == expected_indices
    assert 0 < len(expected_indices) < len(indices)
    assert f"on {len(expected_indices)} validation images" in record.reason


def test_champion_without_manifest_is_kept_if_significantly_better(champion_without_manifest):
    record = run_pipeline(WEAK_STUDENT)

    assert (record.decision, record.reason_code) == ("kept", "candidate_significantly_worse")
    assert CARD_FILE.exists()


def test_champion_without_manifest_is_replaced_by_an_equal_candidate(champion_without_manifest):
    record = promote_candidate(make_config())

    assert record.decision == "released"
    assert record.reason_code == "candidate_not_significantly_worse"


def test_corrupt_champion_is_restored_from_an_identical_file_in_models(accurate_release):
    champion_content = MODEL_FILE.read_bytes()
    MODEL_FILE.write_bytes(b"truncated")

    record = promote_candidate(make_config())

    assert record.reason_code == "same_model"
    assert MODEL_FILE.read_bytes() == champion_content


def test_corrupt_champion_without_a_copy_is_reported_with_a_remedy(accurate_release):
    pin_model(paths.MODELS_DIRECTORY / "teacher.onnx", make_config())
    (paths.MODELS_DIRECTORY / "teacher.onnx").unlink()
    MODEL_FILE.write_bytes(b"truncated")

    with pytest.raises(StillhouseError, match=r"model\.onnx.*dvc pull") as error:
        promote_candidate(make_config())

    assert error.value.reason == "corrupt_released_model"


def test_truncated_record_is_recomputed_with_its_pin(accurate_release):
    pin_model(paths.MODELS_DIRECTORY / "teacher.onnx", make_config())
    RECORD_FILE.write_text("{")

    record = promote_candidate(make_config())

    assert (record.reason_code, record.model_name) == ("pinned", "teacher.onnx")


def test_pinned_model_is_kept_until_it_is_unpinned(weak_release):
    pinned = pin_model(paths.MODELS_DIRECTORY / "small-int8.onnx", make_config(WEAK_STUDENT))
    while_pinned = run_pipeline()
    unpinned = unpin_model(make_config())
    after_unpinning = promote_candidate(make_config())

    assert (pinned.decision, pinned.model_name) == ("chosen", "small-int8.onnx")
    assert (while_pinned.decision, while_pinned.reason_code) == ("kept", "pinned")
    assert unpinned.decision == "lifted"
    assert after_unpinning.decision == "released"


def test_rollback_restores_the_previous_model_and_its_name(weak_release):
    config = make_config(WEAK_STUDENT)
    pin_model(paths.MODELS_DIRECTORY / "small-int8.onnx", config)

    record = pin_model(PREVIOUS_MODEL_FILE, config)

    assert record.sha256 == weak_release.sha256
    assert load_release_record().model_name == weak_release.model_name


def test_unpinning_requires_a_pinned_model(accurate_release):
    with pytest.raises(StillhouseError, match="--lift") as error:
        unpin_model(make_config())

    assert error.value.reason == "no_pinned_model"


def test_teacher_is_eligible_only_under_a_budget():
    write_source()

    with_budget = run_pipeline(UNTRAINABLE_STUDENT, ReportConfig(max_bytes=10**6))
    without_budget = run_pipeline(WEAK_STUDENT)

    assert with_budget.model_name == "teacher.onnx"
    assert without_budget.reason_code == "champion_not_eligible"


def test_card_gives_class_recalls_and_the_weights_source(accurate_release):
    card = CARD_FILE.read_text()

    assert re.search(r"\| 1 \| top \| \d+ \| [\d.]+% \|", card)
    assert "trained from scratch" in card


def test_card_example_classifies_a_photograph():
    write_source()
    run_pipeline(replace(ACCURATE_STUDENT, size=8))
    Image.open("images/top/0.png").resize((300, 280)).save("release/photo.jpg")
    example_code = CARD_FILE.read_text().partition("```python")[2].partition("```")[0]

    output = run_example(["-c", example_code])

    assert output == "top\n"


def test_example_script_classifies_an_image(accurate_release):
    script = Path(__file__).parents[2] / "examples/classify.py"

    output = run_example([script, "model.onnx", "../images/top/0.png"])

    assert output == "top\n"


def test_release_directory_holds_no_record_of_the_training_images(accurate_release):
    names = {path.name for path in paths.RELEASE_DIRECTORY.iterdir()}

    assert names == {"model.onnx", "card.md", "history.csv", "release.json"}


def test_vanished_class_blocks_the_release(accurate_release):
    write_class_images("bottom", 2)
    champion = run_pipeline()
    shutil.rmtree("images/bottom")

    record = run_pipeline()

    assert (record.decision, record.reason_code) == ("blocked", "classes_vanished")
    assert "bottom (150 images, now 0)" in record.reason
    assert (record.sha256, record.test_accuracy) == (champion.sha256, champion.test_accuracy)
    assert is_decision_current(record, make_config())


def test_swapped_classes_block_the_release_until_they_are_accepted(accurate_release):
    swap_class_directories()

    blocked = run_pipeline()
    repeated = promote_candidate(make_config())
    accepted = accept_data_change(make_config())
    later = promote_candidate(make_config())

    assert blocked.reason_code == repeated.reason_code == "labels_changed"
    assert "stillhouse release --accept-data" in blocked.reason
    assert (accepted.decision, later.reason_code) == ("released", "same_model")


def test_model_pinned_after_a_blocked_run_has_its_accuracy_marked_unreliable(accurate_release):
    swap_class_directories()
    run_pipeline()

    record = pin_model(MODEL_FILE, make_config())

    assert "unreliable" in record.reason and "changed label" in record.reason


def test_swapped_classes_are_inferred_from_the_champion_without_a_baseline(accurate_release):
    (MANIFEST_DIRECTORY / "labels.json").unlink()
    swap_class_directories()

    record = run_pipeline()

    assert (record.decision, record.reason_code) == ("blocked", "labels_changed")


def test_label_setting_explains_changed_labels(accurate_release):
    swap_class_directories()

    record = run_pipeline(table="none")

    assert record.decision == "released"


def test_accepting_requires_a_blocked_run(accurate_release):
    with pytest.raises(StillhouseError) as error:
        accept_data_change(make_config())

    assert error.value.reason == "no_data_change"


def test_worse_candidate_does_not_win_by_a_new_class_that_it_never_predicts(accurate_release):
    write_class_images("bottom", 2, image_count=12)

    record = run_pipeline(replace(WEAK_STUDENT, omit_classes=("bottom",)))

    assert (record.decision, record.reason_code) == ("kept", "candidate_worse")


def test_change_compares_both_models_on_images_that_neither_was_trained_on(accurate_release):
    old_train_ids = set(load_prepared_dataset(paths.PREPARED_DIRECTORY)["train"].ids)
    run_pipeline(WEAK_STUDENT, seed=1)
    test_ids = set(load_prepared_dataset(paths.PREPARED_DIRECTORY)["test"].ids)

    record = pin_model(paths.MODELS_DIRECTORY / "small.onnx", make_config(WEAK_STUDENT, seed=1))

    change = dict(record.headline)["Change"]
    assert f"the same {len(test_ids - old_train_ids)} test images" in change
    assert load_history()[-1]["change"] == change


def test_later_run_does_not_repeat_the_change(accurate_release):
    record = load_run_record(start_time="9999")

    assert dict(record.headline)["Change"] == NO_CHANGE


def test_old_model_is_measured_without_its_training_images(accurate_release):
    old_train_ids = set(load_prepared_dataset(paths.PREPARED_DIRECTORY)["train"].ids)
    shutil.copy(MODEL_FILE, "old.onnx")
    config = make_config(seed=1)
    run_pipeline(seed=1)
    for name in ("teacher.onnx", "small.onnx"):  # the old model is no longer previous.onnx
        pin_model(paths.MODELS_DIRECTORY / name, config)
    test_ids = set(load_prepared_dataset(paths.PREPARED_DIRECTORY)["test"].ids)

    record = pin_model(Path("old.onnx"), config)

    assert record.test_image_count == len(test_ids - old_train_ids)
    assert f"leaves out {len(test_ids & old_train_ids)} test" in dict(record.headline)["Accuracy"]


def test_model_without_a_manifest_is_marked_and_not_compared(champion_without_manifest):
    promote_candidate(make_config())

    record = pin_model(PREVIOUS_MODEL_FILE, make_config())

    lines = dict(record.headline)
    assert load_history()[-1]["has_training_record"] == "false"
    assert "no record" in lines["Accuracy"]
    assert "cannot be compared" in lines["Change"]


@pytest.mark.parametrize(
    "reason_code", [None, "validation_differs", "untested_classes", "fixed_camera"]
)
def test_range_is_contradicted_only_by_evidence(accurate_release, reason_code):
    dataset = load_prepared_dataset(paths.PREPARED_DIRECTORY)
    labels = dataset.samples.labels
    match reason_code:
        case "validation_differs":
            indices = dataset.get_indices("validation")[::3]
            labels[indices] = 1 - labels[indices]
        case "untested_classes":
            indices = dataset.get_indices("test")
            dataset.split_ids[indices[labels[indices] == 0]] = UNUSED_SPLIT_ID
        case "fixed_camera":
            dataset.caveats.append(Caveat("fixed_camera", "A finding.", "A remedy."))
    model = EvaluatedModel.load(MODEL_FILE, "small.onnx", dataset, make_config().data)

    contradictions = list_range_contradictions(model, confidence=0.95)

    assert list(contradictions) == ([reason_code] if reason_code else [])


def test_new_caveats_and_unreadable_images_reach_the_headline_of_a_current_decision(
    accurate_release,
):
    path = paths.PREPARED_DIRECTORY / "about.json"
    metadata = json.loads(path.read_text())
    metadata["unreadable"] = {"top/cut.png": "truncated"}
    metadata["caveats"] = [{"kind": "fixed_camera", "message": "A finding.", "remedy": "Do."}]
    path.write_text(json.dumps(metadata))
    assert not is_summary_current(make_config())

    lines = dict(refresh_summary(make_config()).headline)

    assert "top/cut.png" in lines["Skipped"]
    assert "A finding." in lines["Range"]
    assert "%" not in lines["Range"]
    assert lines["Range"] in CARD_FILE.read_text()
    assert list_decisions() == ["released"]


def test_edited_card_outlives_a_kept_run(accurate_release):
    CARD_FILE.write_text("Edited.")

    promote_candidate(make_config())

    assert CARD_FILE.read_text() == "Edited."


def test_missing_page_is_written_again(accurate_release):
    page = paths.RELEASE_PAGE_FILE.read_bytes()
    paths.RELEASE_PAGE_FILE.unlink()
    assert not is_summary_current(make_config())

    refresh_summary(make_config())

    assert paths.RELEASE_PAGE_FILE.read_bytes() == page


def test_card_names_the_original_teacher_after_a_rollback(accurate_release):
    original_card = CARD_FILE.read_text()
    arrays, metadata = load_tensors(paths.TEACHER_FILE, "model")
    metadata["blueprint"]["origin"] = "another-teacher"
    save_tensors(paths.TEACHER_FILE, "model", arrays, metadata)
    pin_model(paths.MODELS_DIRECTORY / "small-int8.onnx", make_config())
    assert "another-teacher" in CARD_FILE.read_text()

    pin_model(PREVIOUS_MODEL_FILE, make_config())

    assert CARD_FILE.read_text() == original_card


def test_headline_and_card_give_the_cost_of_a_recall_floor(accurate_release):
    shifted_model = onnx.load(MODEL_FILE)
    # The model's own logits are declared to be shifted, so without the shift none is "top".
    shifted_model.metadata_props.add(key="shift", value=json.dumps({"top": 1000}))
    onnx.save(shifted_model, "shifted.onnx")

    record = pin_model(Path("shifted.onnx"), make_config())

    assert "raises the recall of top from 0.0% to" in dict(record.headline)["Floor"]
    assert "Validation recall without the shift" in CARD_FILE.read_text()
