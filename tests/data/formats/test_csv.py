"""CSV files of pixels, as programs and spreadsheets save them."""

import numpy as np
import pytest
from support.factories import get_label_names, get_load_error, make_random_images, write_file

import stillhouse
from stillhouse.data.formats.csv import pixel_columns

IMAGES = make_random_images(3, 4, 4)
IMAGES[0, 0, :2] = 0, 255
FLAT_IMAGES = IMAGES.reshape(3, 16)
LABELS = [2, 0, 1]
PIXEL_NAMES = [f"pixel{index}" for index in range(16)]
ROWS = np.column_stack([LABELS, FLAT_IMAGES]).tolist()


def format_csv(header, rows, delimiter=","):
    lines = [header, *rows] if header else rows
    return "".join(delimiter.join(map(str, line)) + "\n" for line in lines)


def format_with_labels(labels):
    rows = [[label, *image] for label, image in zip(labels, FLAT_IMAGES, strict=True)]
    return format_csv(None, rows)


KAGGLE_CSV = format_csv(["label", *PIXEL_NAMES], ROWS)
SCALED_ROWS = [[label, *image / 255] for label, image in zip(LABELS, FLAT_IMAGES, strict=True)]
SINGLE_COLUMN_CSV = format_csv(
    ["label", "pixels"], [[label, " ".join(map(str, pixels))] for label, *pixels in ROWS]
)
CSV_VARIANTS = {
    "kaggle": KAGGLE_CSV,
    "rows by columns": format_csv(["label", *(f"{r}x{c}" for r in "1234" for c in "1234")], ROWS),
    "no header": format_csv(None, ROWS),
    "numbered by pandas": format_csv(["", *range(17)], [[i, *row] for i, row in enumerate(ROWS)]),
    "label and numbers": format_csv(["label", *range(16)], ROWS),
    "reversed": format_csv(["Label", *PIXEL_NAMES][::-1], [row[::-1] for row in ROWS]),
    "excel": "\ufeff" + KAGGLE_CSV.replace("\n", ",,\r\n") + "," * 18 + "\r\n",
    "excel unicode": KAGGLE_CSV.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "utf-16": KAGGLE_CSV.encode("utf-16"),
    "semicolons": "sep=;\n" + KAGGLE_CSV.replace(",", ";"),
    "tabs": KAGGLE_CSV.replace(",", "\t"),
    "spaces": KAGGLE_CSV.replace(",", ", "),
    "title": "Digits, 2nd set\n\n" + KAGGLE_CSV + "# the end\n",
    "savetxt": "# "
    + format_csv(["label", *PIXEL_NAMES], [[f"{cell:.18e}" for cell in row] for row in ROWS]),
    "decimal commas": format_csv(None, SCALED_ROWS, ";").replace(".", ","),
    "single column": SINGLE_COLUMN_CSV,
    "single column utf-16": SINGLE_COLUMN_CSV.replace(",", ";").encode("utf-16"),
}


def assert_has_samples(split):
    np.testing.assert_array_equal(split.images, IMAGES[..., None], strict=True)
    assert split.labels.tolist() == LABELS


@pytest.mark.parametrize("name", CSV_VARIANTS)
def test_csv_variant_gives_the_same_samples(tmp_path, name):
    dataset = stillhouse.load(write_file(tmp_path / "a.csv", CSV_VARIANTS[name]))
    assert list(dataset.splits) == ["train"]
    assert_has_samples(dataset["train"])


def test_kaggle_test_file_is_unlabelled(tmp_path):
    write_file(tmp_path / "train.csv", KAGGLE_CSV)
    write_file(tmp_path / "test.csv", format_csv(PIXEL_NAMES, FLAT_IMAGES.tolist()))
    write_file(tmp_path / "sample_submission.csv", "ImageId,Label\n1,0\n2,0\n")
    dataset = stillhouse.load(tmp_path)
    assert list(dataset.splits) == ["train", "unlabelled"]
    assert_has_samples(dataset["train"])
    np.testing.assert_array_equal(dataset["unlabelled"].images, IMAGES[..., None], strict=True)
    assert dataset["unlabelled"].labels is None


def test_labels_may_be_class_names(tmp_path):
    path = write_file(tmp_path / "a.csv", format_with_labels(["c10", "c1", "c2"]))
    dataset = stillhouse.load(path)
    assert dataset.classes == ["c1", "c2", "c10"]
    assert_has_samples(dataset["train"])


def test_label_with_a_thousands_separator_is_a_class_name(tmp_path):
    path = write_file(tmp_path / "a.csv", format_with_labels(["1", '"1,000"', "10"]))
    dataset = stillhouse.load(path)
    assert get_label_names(dataset) == ["1", "1,000", "10"]


def test_usage_column_gives_the_splits(tmp_path):
    rows = [[*row, split] for row, split in zip(ROWS, ["train", "train", "test"], strict=True)]
    path = write_file(tmp_path / "a.csv", format_csv(["label", *PIXEL_NAMES, "Usage"], rows))
    dataset = stillhouse.load(path)
    assert {name: len(split) for name, split in dataset.splits.items()} == {"train": 2, "test": 1}


INVALID_FILES = [
    (KAGGLE_CSV + "1,2,3\n", "row_length_mismatch", "line 5 has 3 cells, not 17"),
    (KAGGLE_CSV + "1" + ",x" * 16, "invalid_pixel_value", "line 5, column 2: 'x'"),
    (KAGGLE_CSV + "#DIV/0!" + ",0" * 16, "missing_label", "image 4"),
    (KAGGLE_CSV + "1.5" + ",0" * 16, "invalid_label", "the label 1.5"),
    (KAGGLE_CSV + "01" + ",0" * 16, "ambiguous_label", "'01'"),
    (KAGGLE_CSV + "Total" + ",700" * 16, "ambiguous_pixel_range", "from 0 to 700"),
    (KAGGLE_CSV.replace("label", "answer"), "no_label_column", "'answer'"),
    (KAGGLE_CSV.replace("pixel7", "pixel8"), "duplicate_column", "2 columns named 'pixel8'"),
    (KAGGLE_CSV.encode("utf-16-le"), "invalid_encoding", "UTF-8"),
    (format_with_labels("aéb").encode("cp1252"), "invalid_encoding", "UTF-8"),
    (format_csv(None, [[0] * 16 + [i] for i in range(10)]), "ambiguous_label_column", "come last"),
    (format_csv(None, ROWS)[1:], "ambiguous_label_column", "line 1 starts or ends with an empty"),
    ("file,label\na.png,cat\n", "no_image_column", "no columns of pixels"),
]


@pytest.mark.parametrize(
    ("content", "reason", "detail"), INVALID_FILES, ids=[case[1] for case in INVALID_FILES]
)
def test_invalid_csv_is_refused_with_its_cause(tmp_path, content, reason, detail):
    error = get_load_error(write_file(tmp_path / "a.csv", content))
    assert error.reason == reason
    assert detail in str(error)


@pytest.fixture
def multi_block_rows(monkeypatch):
    monkeypatch.setattr(pixel_columns, "BLOCK_CHARACTERS", 2000)
    return np.random.default_rng(0).integers(0, 10, (300, 17)).tolist()


def test_rows_keep_their_order_across_blocks(tmp_path, multi_block_rows):
    path = write_file(tmp_path / "train.csv", format_csv(None, multi_block_rows).rstrip())
    split = stillhouse.load(path)["train"]
    actual_rows = np.column_stack([split.labels, split.images.reshape(300, 16)])
    np.testing.assert_array_equal(actual_rows, multi_block_rows)


def test_error_names_the_first_invalid_line_across_blocks(tmp_path, multi_block_rows):
    multi_block_rows[149] = multi_block_rows[179] = [1, 2]
    error = get_load_error(write_file(tmp_path / "train.csv", format_csv(None, multi_block_rows)))
    assert error.reason == "row_length_mismatch"
    assert "line 150 has 2 cells" in str(error)
