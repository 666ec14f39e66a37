"""Validation of params.yaml."""

from pathlib import Path

import pytest

from stillhouse import StillhouseError
from stillhouse.config.loading import load_config, parse_pipeline_config
from stillhouse.config.schema import TaskOptions

VALID_TEXT = """\
data:
  name: mnist
  source: photos
  unlabelled: sources/none.yaml
convert:
  npz: {to: data/mnist.npz}
  idx: {to: data/export/idx}
teacher:
  epochs: 6
soft_labels:
  temperatures: [3]
students:
  small:
    widths: [30, 30]
    seeds: [0]
report: {}
"""


def get_parse_error(text):
    with pytest.raises(StillhouseError) as exc_info:
        parse_pipeline_config(text)
    return exc_info.value


def assert_single_line_error(error, reason, expected_text):
    (line,) = str(error).splitlines()
    assert error.reason == reason
    assert line.startswith("params.yaml")
    assert expected_text in line


def test_default_params_file_is_valid():
    config = load_config(Path(__file__).parents[2] / "params.yaml")

    assert "tiny-mlp" in config.students


def test_yaml_is_parsed_as_dvc_parses_it():
    """In YAML 1.2, `1e-3` is a float and `no` is a string. A BOM and merge keys are accepted."""
    text = VALID_TEXT.replace("epochs: 6", "learning_rate: 1e-3")
    text = text.replace("small:", "no: &base")
    text = text.replace("report:", "  other: {<<: *base}\nreport:")

    config = parse_pipeline_config("\ufeff" + text)

    assert config.teacher.learning_rate == 0.001
    assert config.students["no"].widths == config.students["other"].widths == (30, 30)


@pytest.mark.parametrize("name", ["publish", "stages", "options", "tasks"])
def test_unknown_top_level_section_is_ignored(name):
    config = parse_pipeline_config(VALID_TEXT + name + ": {on: 2020-01-01, 1: 2}\n")

    assert config == parse_pipeline_config(VALID_TEXT)


def test_task_options_default_to_empty():
    config = parse_pipeline_config(VALID_TEXT)

    assert config.task_options == {}


def test_task_options_accept_any_stage_name():
    section = "task_options: {student@small: {retries: 0, timeout_seconds: 5}, my stage: {}}"

    config = parse_pipeline_config(VALID_TEXT + section)

    assert config.task_options == {
        "student@small": TaskOptions(retries=0, timeout_seconds=5.0),
        "my stage": TaskOptions(),
    }


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("retries", "-1"),
        ("retries", "1.5"),
        ("retry_delay_seconds", "-1"),
        ("timeout_seconds", "0"),
        ("timeout_seconds", ".inf"),
        ("timeout", "5"),
    ],
)
def test_invalid_task_option_is_rejected(key, value):
    error = get_parse_error(f"{VALID_TEXT}task_options:\n  fetch:\n    {key}: {value}\n")

    assert_single_line_error(error, "invalid_config", f"line 19: task_options.fetch.{key}:")


@pytest.mark.parametrize(
    ("old", "new", "expected_text"),
    [
        ("epochs", "epoch", "line 9: teacher.epoch: unknown key. Did you mean epochs?"),
        ("widths", "Widths", "line 14: students.small.Widths: unknown key. Did you mean widths?"),
        ("students", "student", "line 12: student: unknown key. Did you mean students?"),
        ("  source: photos\n", "", "line 1: data.source: this key is missing"),
        ("epochs: 6", "epochs: 0", "teacher.epochs: got 0, but it must be greater than 0"),
        ("epochs: 6", "epochs: true", "got true, but it must be an integer"),
        ("epochs: 6", "epochs:", "got no value"),
        ("epochs: 6", "learning_rate: .nan", "finite"),
        ("name: mnist", "name: 2020-01-01", "data.name: YAML reads this as date"),
        ("name: mnist", "size: big", "data.size: got \"big\", but it must be 'auto', or"),
        ("name: mnist", "size: [0, 5]", "size must be from 1"),
        ("name: mnist", "group: (", "not a regular expression"),
        ("name: mnist", "name: cats", "convert.npz.to: with data.name cats"),
        ("source: photos", "source: ~/photos", "full path"),
        ("source: photos", "source: data/raw/mine", "data.source: data/raw/mine overlaps"),
        ("source: photos", "source: ./data/export", "overlaps data/export/idx"),
        ("[30, 30]", "30", "must be a list"),
        ("[30, 30]", "[30, 0]", "students.small.widths"),
        ("[0]", "[1, 1]", "repeated"),
        ("[0]", "[-1]", "students.small.seeds"),
        ("[3]", "[3, 3.0]", "repeated"),
        ("[3]", "[0]", "soft_labels.temperatures"),
        ("small", "a b", "line 13: students.a b: this name is used in paths"),
        ("small", '"a\\n"', "this name is used in paths"),
        ("small", "7", "line 13: students.7: YAML does not read this key as a string"),
        ("small", "Teacher", "are reserved names"),
        ("small", "x-control", "are reserved names"),
        ("small", "x-int8", "are reserved names"),
        ("small:", "Small: {}\n  small:", "collides with Small"),
        ("idx:", "tfrecords:", "unknown format. Did you mean tfrecord?"),
        ("data/export/idx", "data/../other", "under data/"),
        ("data/export/idx", "data/Prepared/x", "overlaps data/prepared"),
        ("data/export/idx", "data/mnist_soft_3.0.npz", "overlaps"),
        (VALID_TEXT, "", "contains no mapping"),
    ],
    ids=lambda value: value[:20],
)
def test_one_invalid_value_is_reported_in_one_line(old, new, expected_text):
    error = get_parse_error(VALID_TEXT.replace(old, new))

    assert_single_line_error(error, "invalid_config", expected_text)


@pytest.mark.parametrize(
    ("old", "new", "expected_text"),
    [
        ("epochs: 6", "epochs: 6\n  epochs: 7", 'line 10: duplicate key "epochs"'),
        ("  epochs", "\tepochs", "line 9: not valid YAML"),
        ("name: mnist", "name: 2020-13-01", "not valid YAML"),
    ],
    ids=lambda value: value[:20],
)
def test_yaml_syntax_error_is_reported_in_one_line(old, new, expected_text):
    error = get_parse_error(VALID_TEXT.replace(old, new))

    assert_single_line_error(error, "invalid_yaml", expected_text)


def test_recursive_alias_is_rejected():
    error = get_parse_error(VALID_TEXT.replace("report: {}", "report: &r {x: *r}"))

    assert_single_line_error(error, "config_too_large", "too deeply nested")


def test_missing_file_suggests_creating_a_workspace(tmp_path):
    with pytest.raises(StillhouseError, match="stillhouse init") as exc_info:
        load_config(tmp_path / "params.yaml")

    assert exc_info.value.reason == "not_a_workspace"


def test_file_that_is_not_utf8_is_rejected(tmp_path):
    path = tmp_path / "params.yaml"
    path.write_text(VALID_TEXT, encoding="utf-16")

    with pytest.raises(StillhouseError, match=r"params\.yaml.*Save it as UTF-8") as exc_info:
        load_config(path)

    assert exc_info.value.reason == "unreadable_file"
