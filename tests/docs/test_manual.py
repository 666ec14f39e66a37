"""The manual lists every key of params.yaml, and its links resolve."""

import re
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import get_args, get_type_hints

import pytest

from stillhouse.config.data import ConvertConfig, DataConfig
from stillhouse.config.schema import PipelineConfig, ReportConfig, SweepConfig, TaskOptions
from stillhouse.config.training import (
    AugmentationConfig,
    OnnxConfig,
    SoftLabelsConfig,
    StudentConfig,
    TeacherConfig,
)

REPOSITORY = Path(__file__).parents[2]
MANUAL_PAGES = sorted(REPOSITORY.glob("docs/*.md"))
MARKDOWN_FILES = [REPOSITORY / "README.md", REPOSITORY / "CHANGELOG.md", *MANUAL_PAGES]
PARAMETERS_PAGE = REPOSITORY / "docs/parameters.md"
# The sections of PARAMETERS_PAGE whose tables list the fields of each config class.
ANCHORS_BY_CONFIG_CLASS = {
    DataConfig: ["data"],
    ConvertConfig: ["convert"],
    TeacherConfig: ["teacher-and-students", "teacher-only"],
    OnnxConfig: ["teacheronnx"],
    StudentConfig: ["teacher-and-students", "students-only"],
    SoftLabelsConfig: ["soft_labels"],
    AugmentationConfig: ["augment"],
    ReportConfig: ["report"],
    SweepConfig: ["sweep"],
    TaskOptions: ["task_options"],
}


def read_prose(path):
    """Return a Markdown file's text without its fenced code blocks."""
    return re.sub(r"```.*?```", "", path.read_text(encoding="utf-8"), flags=re.DOTALL)


def read_sections(path):
    """Return the text under each heading, by the anchor that GitHub gives the heading."""
    _, *parts = re.split(r"^#+ (.+)$", read_prose(path), flags=re.MULTILINE)
    anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in parts[::2]]
    return dict(zip(anchors, parts[1::2], strict=True))


def list_table_keys(section_text):
    """Return the code spans in the first column of a section's tables."""
    first_cells = re.findall(r"^\| (.+?) \|", section_text, flags=re.MULTILINE)
    return re.findall(r"`(\w+)`", " ".join(first_cells))


def collect_config_classes(annotation):
    """Return the dataclasses in a type annotation and, recursively, in their fields."""
    if is_dataclass(annotation):
        config_classes = {annotation}
        nested_annotations = get_type_hints(annotation).values()
    else:
        config_classes = set()
        nested_annotations = get_args(annotation)
    return config_classes.union(*map(collect_config_classes, nested_annotations))


def list_relative_links(path):
    targets = re.findall(r"\]\(([^)\s]+)\)", read_prose(path))
    return [target for target in targets if "://" not in target]


def is_valid_link(source_path, link):
    relative_path, _, anchor = link.partition("#")
    target_path = source_path.parent / relative_path if relative_path else source_path
    return target_path.is_file() and (not anchor or anchor in read_sections(target_path))


def test_every_config_class_has_a_section_on_the_parameters_page():
    config_classes = collect_config_classes(PipelineConfig) - {PipelineConfig}

    assert config_classes == ANCHORS_BY_CONFIG_CLASS.keys()


def test_every_top_level_key_is_in_a_heading_of_the_parameters_page():
    headings = re.findall(r"^## .+$", read_prose(PARAMETERS_PAGE), flags=re.MULTILINE)

    documented_keys = set(re.findall(r"`(\w+)`", " ".join(headings)))

    assert {field.name for field in fields(PipelineConfig)} <= documented_keys


@pytest.mark.parametrize("config_class", ANCHORS_BY_CONFIG_CLASS, ids=lambda cls: cls.__name__)
def test_parameters_page_lists_exactly_the_keys_of_a_section(config_class):
    sections = read_sections(PARAMETERS_PAGE)

    documented_keys = [
        key
        for anchor in ANCHORS_BY_CONFIG_CLASS[config_class]
        for key in list_table_keys(sections[anchor])
    ]

    assert sorted(documented_keys) == sorted(field.name for field in fields(config_class))


@pytest.mark.parametrize("path", MARKDOWN_FILES, ids=lambda path: path.name)
def test_relative_links_and_anchors_resolve(path):
    broken_links = [link for link in list_relative_links(path) if not is_valid_link(path, link)]

    assert broken_links == []


def test_readme_links_to_every_page():
    linked_paths = {REPOSITORY / link for link in list_relative_links(REPOSITORY / "README.md")}

    assert set(MANUAL_PAGES) <= linked_paths
