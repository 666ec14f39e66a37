"""The run's page, reports/report.html, and the released file's, reports/release.html."""

import html
import re
from dataclasses import replace

import numpy as np
import pytest
from support.synthetic import make_striped_dataset

from stillhouse.artifacts.prepared import load_prepared_dataset, save_prepared_dataset
from stillhouse.config.schema import ReportConfig
from stillhouse.evaluation.holdout_outputs import HoldoutOutputs
from stillhouse.report.release_page import write_release_page
from stillhouse.tasks.export import run_export
from stillhouse.tasks.report import run_report
from stillhouse.tasks.soft_labels import run_soft_labels
from stillhouse.tasks.teacher import run_teacher
from stillhouse.utils import paths

HEADLINE = (("Released", "<b>old.onnx"),)
PHONE_WIDTH = 390


def make_outputs(dataset, validation_error_count=0):
    """Return outputs that are right, except for the first validation images of class 0."""
    indices = dataset.get_indices("validation", "test")
    predicted_labels = dataset.samples.labels[indices]
    predicted_labels[np.flatnonzero(predicted_labels == 0)[:validation_error_count]] = 1
    logits = 5 * np.eye(len(dataset.classes), dtype=np.float32)[predicted_labels]
    return HoldoutOutputs("old.onnx", dataset, dataset.classes, indices, logits)


def render_release_page(outputs):
    write_release_page(HEADLINE, outputs, "stripes")
    return paths.RELEASE_PAGE_FILE.read_text("utf-8")


def render_run_page(config, **report_options):
    run_report(replace(config, report=ReportConfig(**report_options)))
    return paths.REPORT_FILE.read_text("utf-8")


def get_model_section(page_html):
    (section,) = re.findall(r'<section id="model">(.*?)</section>', page_html, re.DOTALL)
    return section


def parse_table(page_html, table_id):
    """Return the text of each row's other cells, by the text of its first cell."""
    table = page_html.partition(f'id="{table_id}">')[2].partition("</table>")[0]
    rows = {}
    for row in re.findall(r"<tr.*?</tr>", table, re.DOTALL):
        cells = re.split(r"<t[dh][^>]*>", row)[1:]
        name, *values = (html.unescape(re.sub(r"<.*?>", "", cell)).strip() for cell in cells)
        rows[name] = values
    return rows


def test_release_page_opens_with_the_escaped_headline(prepared_dataset):
    header, _, _ = render_release_page(make_outputs(prepared_dataset)).partition("</header>")

    assert "<b>Released:</b> &lt;b&gt;old.onnx" in header
    assert "candidate" not in header


def test_release_page_shows_the_released_files_validation_errors(prepared_dataset):
    section = get_model_section(render_release_page(make_outputs(prepared_dataset, 14)))

    assert "14 of 200 validation images" in section
    assert "0 of 200 test images" in section
    assert re.findall(r'--intensity: 1.0">(\d+)', section) == ["14"]
    assert section.count("<figure>") == 14


def test_release_page_counts_each_class_at_each_threshold(prepared_dataset):
    page_html = render_release_page(make_outputs(prepared_dataset, 14))

    image_count = (prepared_dataset.get_labels("validation") == 0).sum()
    row = parse_table(page_html, "class-thresholds")[prepared_dataset.classes[0]]
    assert row[:2] == [str(image_count), f"{image_count - 14} / 14"]


def test_release_page_has_the_runs_models_but_not_its_candidates_errors(prepared_dataset):
    report_html = paths.REPORT_FILE.read_text("utf-8")

    page_html = render_release_page(make_outputs(prepared_dataset))

    assert parse_table(page_html, "models") == parse_table(report_html, "models") != {}
    assert page_html.count("Confusion matrix") == 1
    assert paths.REPORT_FILE.read_text("utf-8") == report_html


def test_release_page_needs_no_run_report(prepared_dataset):
    paths.REPORT_FILE.unlink()

    assert "old.onnx" in get_model_section(render_release_page(make_outputs(prepared_dataset)))


def test_release_page_without_a_model_has_no_model_section_or_picture(prepared_dataset):
    render_release_page(make_outputs(prepared_dataset, 1))
    had_picture = paths.RELEASE_ERRORS_PICTURE.exists()

    page_html = render_release_page(None)

    assert "Confusion matrix" not in page_html
    assert (had_picture, paths.RELEASE_ERRORS_PICTURE.exists()) == (True, False)


@pytest.mark.parametrize(
    ("first_row", "expected"),
    [(200, "left out: 200"), (400, "trained on all of the current validation and test images")],
)
def test_release_page_says_which_images_the_file_was_trained_on(
    prepared_dataset, first_row, expected
):
    outputs = make_outputs(prepared_dataset)
    outputs = replace(
        outputs, indices=outputs.indices[first_row:], logits=outputs.logits[first_row:]
    )

    assert expected in get_model_section(render_release_page(outputs))


def test_release_page_warns_of_a_missing_training_record(prepared_dataset):
    outputs = replace(make_outputs(prepared_dataset), has_training_record=False)

    assert "training record is missing" in get_model_section(render_release_page(outputs))


def test_release_page_matches_another_models_classes_by_name(prepared_dataset):
    outputs = make_outputs(prepared_dataset)
    model_classes = ["retired", *prepared_dataset.classes[2::-1]]
    outputs = replace(outputs, model_classes=model_classes, logits=outputs.logits[:, ::-1])

    section = get_model_section(render_release_page(outputs))

    error_count = (prepared_dataset.get_labels("test") == 3).sum()
    assert f"{error_count} of 200 test images" in section
    assert "retired: 98%" in section


def test_release_page_shows_what_a_recall_floor_costs_other_classes(prepared_dataset):
    other_class, favored_class, *_ = prepared_dataset.classes
    outputs = make_outputs(prepared_dataset)
    outputs.logits[np.flatnonzero(outputs.labels == 0)[:3], 1] = 6
    outputs = replace(outputs, logit_offsets={favored_class: 2.0})

    rows = parse_table(render_release_page(outputs), "shift-cost")

    assert list(rows)[2:4] == [favored_class, other_class]
    assert rows["All (accuracy)"][:3] == ["200", "100.0% → 98.5%", "-3"]
    assert rows[other_class][2] == "-3"


def test_run_page_presents_no_refused_model_as_deployable(prepared_dataset, small_config):
    page_html = render_run_page(small_config, max_multiply_adds=1)

    statuses = {cells[3] for cells in parse_table(page_html, "models").values()}
    assert statuses == {"Status", "refused"}
    assert "of the refused model" in page_html
    assert "--min-confidence" not in page_html
    assert 'class="selected"' not in page_html


def test_run_page_lists_int8_candidates_under_a_size_budget(prepared_dataset, small_config):
    rows = parse_table(render_run_page(small_config, max_bytes=15_000), "models")

    assert rows["flat.onnx"][3] == "refused"
    assert rows["flat-int8.onnx"][3] in ("passed", "candidate", "comparison only")


@pytest.fixture
def long_class_name_pages(prepared_dataset, small_config):
    """Write both pages for 100 classes with very long names."""
    dataset = replace(
        make_striped_dataset((300, 200, 100, 0), image_shape=(100, 4, 1), class_count=100),
        classes=[f"{'Averyverylongclassname' * 3}{number}" for number in range(100)],
    )
    save_prepared_dataset(dataset, paths.PREPARED_DIRECTORY)
    config = replace(small_config, students={})
    run_teacher(config)
    run_soft_labels(config)
    run_export(config, "teacher")
    run_report(config)
    outputs = make_outputs(load_prepared_dataset(paths.PREPARED_DIRECTORY), 1)
    render_release_page(replace(outputs, logit_offsets={dataset.classes[1]: 1.0}))
    return paths.REPORT_FILE, paths.RELEASE_PAGE_FILE


@pytest.fixture
def phone(browser):
    page = browser.new_page(viewport={"width": PHONE_WIDTH, "height": 800})
    yield page
    page.close()


def test_pages_fit_a_phone_with_many_long_class_names(long_class_name_pages, phone):
    page_widths = []
    for path in long_class_name_pages:
        phone.goto(path.resolve().as_uri())
        page_widths.append(phone.evaluate("document.documentElement.scrollWidth"))

    assert page_widths == [PHONE_WIDTH, PHONE_WIDTH]


def test_models_table_keeps_its_first_column_on_a_phone(prepared_dataset, phone):
    phone.goto(paths.REPORT_FILE.resolve().as_uri())
    first_cell = phone.locator("#models td").first
    initial_box = first_cell.bounding_box()

    scroll_offset = phone.locator("#models").evaluate(
        "table => { table.parentElement.scrollLeft = 1e4; return table.parentElement.scrollLeft }"
    )

    assert scroll_offset > 100
    assert first_cell.bounding_box() == pytest.approx(initial_box, abs=1)
    assert initial_box["width"] < PHONE_WIDTH / 2
