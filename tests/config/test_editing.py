"""Overrides of params.yaml, as given with `--set`."""

import re
from pathlib import Path

import pytest

from stillhouse.config.editing import apply_overrides, load_yaml, merge_into_yaml, parse_override
from stillhouse.config.schema import TaskOptions
from stillhouse.utils.errors import StillhouseError
from stillhouse.utils.transaction import FileTransaction

ORIGINAL_TEXT = (Path(__file__).parents[2] / "params.yaml").read_text()


def set_params(*overrides):
    return apply_overrides(overrides, FileTransaction())


@pytest.fixture
def params_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = tmp_path / "params.yaml"
    path.write_text(ORIGINAL_TEXT)
    return path


def test_override_changes_one_line_and_keeps_its_comment(params_file):
    config = set_params("soft_labels.views=31")

    line_pairs = zip(ORIGINAL_TEXT.splitlines(), params_file.read_text().splitlines(), strict=True)
    ((old_line, new_line),) = [(old, new) for old, new in line_pairs if old != new]
    assert config.soft_labels.views == 31
    assert new_line.startswith("  views: 31 ")
    assert new_line.partition("#")[2] == old_line.partition("#")[2] != ""


def test_values_are_parsed_as_dvc_parses_them(params_file):
    config = set_params(
        "teacher.learning_rate=1e-3", "students.tiny-mlp.widths=[4, 4]", "data.source=my photos #2"
    )

    assert config.teacher.learning_rate == 0.001
    assert config.students["tiny-mlp"].widths == (4, 4)
    assert config.data.source == "my photos #2"


def test_integer_temperature_in_an_override_is_written_as_a_float(params_file):
    set_params("soft_labels.temperatures=[2, 4.5]")

    assert "temperatures: [2.0, 4.5]" in params_file.read_text()


def test_integer_temperature_in_the_file_is_rewritten_as_a_float(params_file):
    params_file.write_text(ORIGINAL_TEXT.replace("temperatures: [3.0]", "temperatures: [7]"))

    set_params()

    assert "temperatures: [7.0]" in params_file.read_text()


def test_npz_export_path_follows_the_dataset_name(params_file):
    config = set_params("data.name=cats")

    assert config.convert["npz"].to == "data/cats.npz"


def test_students_can_be_added_and_removed(params_file):
    config = set_params("students.wide-mlp=null", "students.new={architecture: mlp, widths: [5]}")

    assert list(config.students) == ["tiny-cnn", "tiny-mlp", "new"]


@pytest.mark.parametrize("initial_section", ["", "task_options: {}\n", "task_options:\n"])
def test_task_options_can_be_set_in_an_absent_or_empty_section(params_file, initial_section):
    params_file.write_text(ORIGINAL_TEXT + initial_section)

    config = set_params(
        "task_options.teacher.retries=2", "task_options.student@tiny-cnn.timeout_seconds=60"
    )

    assert config.task_options == {
        "teacher": TaskOptions(retries=2),
        "student@tiny-cnn": TaskOptions(timeout_seconds=60),
    }
    assert params_file.read_text().startswith(ORIGINAL_TEXT)


def test_task_options_entry_can_be_removed(params_file):
    config = set_params("task_options.teacher.retries=2", "task_options.teacher=null")

    assert config.task_options == {}


@pytest.mark.parametrize(
    "override", ["students.tiny-mlp=null", "convert={}", "soft_labels.temperatures=[1]"]
)
def test_comment_above_the_next_section_is_kept(params_file, override):
    sections = ("teacher", "students", "report")
    section_pattern = rf"\n({'|'.join(sections)}):"
    params_file.write_text(re.sub(section_pattern, r"\n# About \1\n\1:", ORIGINAL_TEXT))

    set_params(override)

    for section in sections:
        assert f"\n\n# About {section}\n{section}:" in params_file.read_text()


def test_override_of_an_anchor_does_not_change_its_alias(params_file):
    text = ORIGINAL_TEXT.replace("  tiny-cnn:\n", "  tiny-cnn: &small\n")
    params_file.write_text(text.replace("  wide-mlp:\n", "  twin: *small\n  wide-mlp:\n"))
    original_alias = set_params().students["twin"]

    students = set_params("students.tiny-cnn.epochs=1").students

    assert students["tiny-cnn"].epochs == 1
    assert students["twin"] == original_alias


@pytest.mark.parametrize(
    ("override", "reason"),
    [
        ("teacher.epochs", "invalid_override"),
        ("teacher.epochs=", "invalid_override"),
        ("teacher..epochs=3", "invalid_override"),
        ("teacher.widths=[1,", "invalid_override"),
        ("teacher.epochs=many", "invalid_config"),
        ("teacher.epoch=3", "invalid_config"),
        ("teacher.epochs.x=3", "invalid_config"),
        ("task_options.teacher.retry=2", "invalid_config"),
        ("students.nobody=null", "unknown_entry"),
        ("task_options.teacher=null", "unknown_entry"),
        ("students.tiny_mlp.epochs=3", "unknown_student"),
        ("epochs=3", "unknown_section"),
        ("task_option.teacher.retries=2", "unknown_section"),
    ],
)
def test_invalid_override_leaves_the_file_unchanged(params_file, override, reason):
    with pytest.raises(StillhouseError) as exc_info:
        set_params("teacher.epochs=1", override)

    assert exc_info.value.reason == reason
    assert params_file.read_text() == ORIGINAL_TEXT


@pytest.mark.parametrize("section", ["convert", "students"])
def test_all_entries_of_a_section_can_be_removed(section):
    removals = dict.fromkeys(load_yaml(ORIGINAL_TEXT)[section])

    edited_text = merge_into_yaml(ORIGINAL_TEXT, [{section: removals}])

    assert load_yaml(edited_text)[section] == {}


@pytest.mark.parametrize(
    "override",
    [
        "teacher.epochs: 3",
        " `teacher.epochs: 3` ",
        "--set 'teacher.epochs=3'",
        "teacher.epochs = 3",
    ],
)
def test_override_accepts_the_syntax_of_messages_and_docs(override):
    change = parse_override(override)

    assert change == {"teacher": {"epochs": 3}}
