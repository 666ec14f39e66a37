"""Labels and splits from the files beside the images."""

import gzip
import io
import json
import os
import pickle
import random
import re
import shlex
import tarfile
import time

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.factories import create_image_tree, get_load_error, write_file

import stillhouse
from stillhouse import StillhouseError

LABELS = {
    "images/001.png": "cat",
    "images/002.png": "dog",
    "images/é 3.png": "cat",
    "images/004.png": "naïve",
}
CSV = "file,label\n001.png,cat\n002.png,dog\né 3.png,cat\n004.png,naïve\n"
DATED_PATHS = [f"2024-0{1 + index // 3}/img{index}.png" for index in range(6)]
NAMES = [f"img{index}.png" for index in range(6)]
PETS = ["cat", "dog"] * 3


def load_assignments(root, **options):
    """Return the split and class of each image, by its path."""
    dataset = stillhouse.load(root, **options)
    return {
        path: (name, None if split.labels is None else dataset.classes[split.labels[index]])
        for name, split in dataset.splits.items()
        for index, path in enumerate(split.files)
    }


def load_labels(root, **options):
    return {path: label for path, (_, label) in load_assignments(root, **options).items()}


def format_table(header, *columns):
    rows = [",".join(map(str, row)) for row in zip(*columns, strict=True)]
    return "\n".join([header, *rows, ""])


def parse_suggested_options(error):
    """Return each `--table VALUE` and `--pattern VALUE` in a message as arguments of `load`."""
    suggestions = re.findall(r"`--(table|pattern) ([^`]+)`", str(error))
    return [{option: shlex.split(value)[0]} for option, value in suggestions]


def make_label_studio_task(path, label):
    result = [{"from_name": "choice", "value": {"choices": [label]}}]
    url = f"/data/upload/1/0a1b2c3d-{path.rpartition('/')[2]}"
    return {"data": {"image": url}, "annotations": [{"result": result}]}


def encode_workbook(**rows_by_sheet):
    workbook = openpyxl.Workbook()
    for name, rows in rows_by_sheet.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    stream = io.BytesIO()
    workbook.save(stream)
    return stream.getvalue()


def encode_parquet(**columns):
    stream = io.BytesIO()
    pq.write_table(pa.table(columns), stream)
    return stream.getvalue()


TEXT_TABLES = {
    "plain.csv": CSV,
    "excel.csv": ("\ufeffsep=;\n" + CSV.replace(",", ";") + ";\n").replace("\n", "\r\n"),
    "unicode.txt": CSV.replace(",", "\t").encode("utf-16"),
    "titled.csv": f"My labels,\n,\n{CSV}",
    "stems.csv": CSV.replace(".png", "").replace("00", ""),
    "windows.csv": "".join(
        f"C:\\set\\{path.replace('/', '\\')},{label}\n" for path, label in LABELS.items()
    ),
    "list.txt": "".join(f"{path} {label}\n" for path, label in LABELS.items()),
    "metadata.jsonl": "\n".join(
        json.dumps({"file_name": path, "label": label}) for path, label in LABELS.items()
    ),
    "studio.json": json.dumps([make_label_studio_task(*row) for row in LABELS.items()]),
    "_classes.csv": "filename, cat, dog, naïve\n001.png, 1, 0, 0\n002.png, 0, 1, 0\n"
    "é 3.png, 1, 0, 0\n004.png, 0, 0, 1\n",
}
TABLES = TEXT_TABLES | {
    "padded.csv": CSV.replace("dog", "\u00a0dog\u200b").replace(",cat\né", ",cat\u3000\né"),
    "labels.csv.gz": gzip.compress(CSV.encode()),
    "labels.xlsx": encode_workbook(notes=[["Draft"]], rows=[("File", "Label"), *LABELS.items()]),
    "metadata.parquet": encode_parquet(file_name=list(LABELS), label=list(LABELS.values())),
    "sanitized.json": TEXT_TABLES["studio.json"].replace(" 3.png", "_3.png"),
}


@pytest.fixture
def root(tmp_path):
    return create_image_tree(tmp_path / "set", *LABELS)


@pytest.fixture
def dated_root(tmp_path):
    """A source whose directories would become classes if its label file were ignored."""
    return create_image_tree(tmp_path / "set", *DATED_PATHS)


@pytest.fixture
def flat_root(tmp_path):
    return create_image_tree(tmp_path / "set", *NAMES)


@pytest.mark.parametrize("name", TABLES)
def test_table_variant_gives_the_same_labels(root, name):
    write_file(root / name, TABLES[name])
    labels = load_labels(root)
    assert labels == LABELS


@pytest.fixture
def kaggle_root(tmp_path):
    create_image_tree(tmp_path, "train_images/1.png", "train_images/2.png", "test_images/3.png")
    write_file(tmp_path / "train.csv", "id,species\n1,ant\n2,bee\n9,ant\n")
    write_file(tmp_path / "sample_submission.csv", "id,species\n3,ant\n")
    return tmp_path


def test_sample_submission_gives_no_labels(kaggle_root):
    assignments = load_assignments(kaggle_root)
    assert list(assignments.values()) == [("train", "ant"), ("train", "bee"), ("unlabelled", None)]


def test_notes_name_the_label_column_and_rows_without_a_file(kaggle_root):
    notes = " ".join(stillhouse.load(kaggle_root).notes)
    assert "from train.csv (species)" in notes
    assert "without a file: 9" in notes


def test_split_column_gives_the_splits(root):
    write_file(root / "all.csv", "file,label,split\n001,cat,train\n002,dog,train\n004,dog,test\n")
    assignments = load_assignments(root)
    assert assignments["images/004.png"] == ("test", "dog")


def test_notes_name_files_without_a_row(root):
    write_file(root / "all.csv", "file,label,split\n001,cat,train\n002,dog,train\n004,dog,test\n")
    notes = stillhouse.load(root).notes
    assert "Files without a row: images/é 3.png." in notes


def test_workbook_sheets_named_after_splits_give_the_splits(flat_root):
    rows = list(zip(NAMES, [1.0, 2.0] * 3, strict=True))
    write_file(flat_root / "labels.xlsx", encode_workbook(train=rows[:5], test=rows[5:]))
    assignments = load_assignments(flat_root)
    assert assignments["img0.png"] == ("train", "1")
    assert assignments["img5.png"] == ("test", "2")


@pytest.mark.parametrize(
    ("tables", "reason", "choices", "options"),
    [
        (
            {"a.csv": CSV, "b.csv": CSV.replace("dog", "fox")},
            "conflicting_tables",
            "a.csv, b.csv",
            {"table": "a.csv"},
        ),
        (
            {"a.csv": "file,kind,coat\n001,cat,x\n002,dog,x\né 3,cat,y\n004,naïve,y\n"},
            "ambiguous_label_column",
            "kind, coat",
            {"column": "kind"},
        ),
    ],
)
def test_ambiguity_lists_the_choices_and_an_option_resolves_it(
    root, tables, reason, choices, options
):
    for name, content in tables.items():
        write_file(root / name, content)
    error = get_load_error(root)
    labels = load_labels(root, **options)
    assert error.reason == reason
    assert choices in str(error)
    assert labels == LABELS


def test_conflict_with_class_directories_suggests_an_option_for_each_side(tmp_path):
    create_image_tree(tmp_path, "cat/1.png", "cat/2.png", "dog/3.png")
    write_file(tmp_path / "labels.csv", "file,label\n1.png,cat\n2.png,dog\n3.png,dog\n")
    error = get_load_error(tmp_path)
    suggestions = parse_suggested_options(error)
    labels = [load_labels(tmp_path, **options)["cat/2.png"] for options in suggestions]
    assert error.reason == "conflicting_labels"
    assert suggestions == [{"table": "labels.csv"}, {"table": "none"}]
    assert labels == ["dog", "cat"]


def test_options_suggested_for_a_conflict_keep_the_test_split(dated_root):
    write_file(dated_root / "labels.csv", format_table("file,label", NAMES, PETS))
    write_file(dated_root / "test.txt", "img5.png\n")
    suggestions = parse_suggested_options(get_load_error(dated_root))
    results = [load_assignments(dated_root, **options)[DATED_PATHS[5]] for options in suggestions]
    assert results == [("test", "dog"), ("test", "2024-02")]


@pytest.mark.parametrize("labels", [PETS, sorted(PETS)])
def test_date_directories_never_override_a_label_column(dated_root, labels):
    dates = [path.partition("/")[0] for path in DATED_PATHS]
    write_file(dated_root / "labels.csv", format_table("file,date,label", NAMES, dates, labels))
    error = get_load_error(dated_root)
    assert error.reason == "conflicting_labels"


def test_table_may_number_the_class_directories(tmp_path):
    create_image_tree(tmp_path, "cat/a.png", "cat/b.png", "dog/c.png")
    write_file(tmp_path / "labels.csv", "file,label\na.png,7\nb.png,7\nc.png,3\n")
    labels = load_labels(tmp_path)
    assert list(labels.values()) == ["cat", "cat", "dog"]


def test_chosen_table_of_one_split_leaves_the_class_directories_of_another(tmp_path):
    create_image_tree(tmp_path, "train/cat/a.png", "train/dog/b.png", "val/c.png")
    write_file(tmp_path / "val/labels.csv", "file,label\nc.png,dog\n")
    labels = load_labels(tmp_path, table="val/labels.csv")
    assert list(labels.values()) == ["cat", "dog", "dog"]


UNUSABLE_FILES = {
    "annotations.xml": "".join(f'<image name="{name}"><tag label="a"/></image>' for name in NAMES),
    "coco.json": json.dumps({"images": [{"file_name": name} for name in NAMES]}),
    "mapping.yaml": "".join(f"{name[:-4]}: cat\n" for name in NAMES),
    "labels.bin": b"\1" + pickle.dumps(dict.fromkeys(NAMES, "cat")),
    "labels.ods": b"PK\3\4",
    "scores.csv": format_table("file,score", NAMES, [0.5, 1.5] * 3),
    "renamed.csv": format_table("file,label", [f"old_{name}" for name in NAMES], PETS),
    "holdout.txt": "img1.png\nimg4.png\n",
    "splits.json": '{"train": [0, 1, 2, 3], "test": [4, 5]}',
    "train.txt": "img0.png\nimg1.png\nimg3.png\n",
}


@pytest.mark.parametrize("name", UNUSABLE_FILES)
def test_unusable_annotation_file_is_refused_by_name(dated_root, name):
    write_file(dated_root / name, UNUSABLE_FILES[name])
    error = get_load_error(dated_root)
    (options,) = parse_suggested_options(error)
    dataset = stillhouse.load(dated_root, **options)
    assert error.reason == "unused_annotation_file"
    assert name in str(error)
    assert dataset.classes == ["2024-01", "2024-02"]


def test_annotation_files_for_single_images_are_refused(dated_root):
    for path in DATED_PATHS:
        write_file((dated_root / path).with_suffix(".json"), '{"label": "cat"}')
    error = get_load_error(dated_root)
    assert error.reason == "unused_annotation_file"
    assert "img0.json" in str(error)


def test_unusable_file_beside_a_table_suggests_that_table(flat_root):
    write_file(flat_root / "labels.csv", format_table("file,label", NAMES, PETS))
    write_file(flat_root / "coco.json", UNUSABLE_FILES["coco.json"])
    (options,) = parse_suggested_options(get_load_error(flat_root))
    labels = load_labels(flat_root, **options)
    assert labels == dict(zip(NAMES, PETS, strict=True))


def test_chosen_labels_do_not_excuse_an_unusable_split_file(flat_root):
    write_file(flat_root / "labels.csv", format_table("file,label", NAMES, PETS))
    write_file(flat_root / "splits.json", UNUSABLE_FILES["splits.json"])
    error = get_load_error(flat_root, table="labels.csv")
    assert error.reason == "unused_annotation_file"
    assert "splits.json" in str(error)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("LICENSE.txt", "".join(f"{name} CC-BY\n" for name in NAMES)),
        ("md5sums.txt", "".join(f"{index:032x}  {name}\n" for index, name in enumerate(NAMES))),
        ("files.txt", "\n".join(DATED_PATHS)),
        ("notes.txt", "Café".encode("cp1252")),
        ("train_log.txt", "epoch 1: 0.5\n"),
        ("sizes.csv", format_table("file,width,height", NAMES, [4] * 6, [4] * 6)),
    ],
)
def test_file_without_annotations_does_not_stop_loading(dated_root, name, content):
    write_file(dated_root / name, content)
    dataset = stillhouse.load(dated_root)
    assert dataset.classes == ["2024-01", "2024-02"]


def test_numbered_class_list_does_not_label_numbered_images(tmp_path):
    create_image_tree(tmp_path, "cat/0.png", "cat/1.png", "dog/2.png", "dog/3.png")
    write_file(tmp_path / "classes.txt", "0 cat\n1 dog\n")
    labels = load_labels(tmp_path)
    assert list(labels.values()) == ["cat", "cat", "dog", "dog"]


@pytest.mark.parametrize(
    ("title", "cells"),
    [("split", [0, 1]), ("is_test", [False, True]), ("group", ["train", "holdout"])],
)
def test_unusable_split_column_is_refused_by_name(flat_root, title, cells):
    content = format_table(f"file,label,{title}", NAMES, PETS, sorted(cells * 3))
    write_file(flat_root / "labels.csv", content)
    error = get_load_error(flat_root)
    assert error.reason == "unknown_split"
    assert repr(title) in str(error)


def test_test_list_of_images_in_the_training_directory_is_refused(tmp_path):
    create_image_tree(tmp_path, "train/cat/a.png", "train/dog/b.png", "train/dog/c.png")
    write_file(tmp_path / "test.txt", "c.png\n")
    error = get_load_error(tmp_path)
    assert error.reason == "conflicting_splits"


def test_train_val_list_is_not_the_validation_split(dated_root):
    write_file(dated_root / "train_val_list.txt", "\n".join(NAMES[:5]))
    write_file(dated_root / "test_list.txt", NAMES[5])
    dataset = stillhouse.load(dated_root)
    assert {name: len(split) for name, split in dataset.splits.items()} == {"train": 5, "test": 1}


@pytest.mark.parametrize(
    "labels", [["1", "1,000", "1.0"], ["null", "NA", "nan"], ["01", "1", "100"], ["a", "A", "a b"]]
)
def test_distinct_label_cells_are_distinct_classes(flat_root, labels):
    cells = [f'"{label}"' for label in labels * 2]
    write_file(flat_root / "labels.csv", format_table("file,label", NAMES, cells))
    actual_labels = load_labels(flat_root)
    assert actual_labels == dict(zip(NAMES, labels * 2, strict=True))


def test_only_an_empty_cell_is_missing_and_a_null_marker_is_reported(flat_root):
    write_file(flat_root / "labels.csv", format_table("file,label", NAMES, ["a", "null", ""] * 2))
    dataset = stillhouse.load(flat_root)
    assert len(dataset["unlabelled"]) == 2
    assert any("class names: null" in note for note in dataset.notes)


@pytest.mark.parametrize("cell", ["cat|fox", "cat;fox", '"cat, fox"', "cat dog", "\"['a', 'b']\""])
def test_cell_with_several_labels_is_refused(flat_root, cell):
    write_file(flat_root / "labels.csv", format_table("file,label", NAMES, [*PETS[:5], cell]))
    error = get_load_error(flat_root)
    assert error.reason == "multi_label"
    assert "img5.png" in str(error)


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (CSV.encode("cp1252"), "invalid_encoding"),
        ("1,café\n2,thé\n4,café\n".encode("cp1252"), "invalid_encoding"),
        ("file,label\n001.png,\n002.png,\n", "unused_annotation_file"),
        (CSV.encode("utf-16-le"), "invalid_encoding"),
        (CSV.replace("dog", "dog,fox"), "row_length_mismatch"),
        (CSV.replace("dog", "#N/A"), "missing_label"),
        (CSV.replace("dog", '"dog'), "corrupt_file"),
    ],
)
def test_invalid_table_is_refused_with_its_cause(root, content, reason):
    write_file(root / "labels.csv", content)
    error = get_load_error(root)
    assert error.reason == reason
    assert "labels.csv" in str(error)


@pytest.mark.parametrize("labels", [["Boeing 707", "A320"], ["Boeing 707", "Boeing 737"]])
def test_labels_in_a_text_list_may_contain_spaces(flat_root, labels):
    expected = dict(zip(NAMES, labels * 3, strict=True))
    write_file(flat_root / "list.txt", "\n".join(map(" ".join, expected.items())))
    actual = load_labels(flat_root)
    assert actual == expected


@pytest.fixture
def predictions_root(flat_root):
    content = format_table("id,class,confidence", NAMES, PETS, [0.9] * 6)
    write_file(flat_root / "out.csv", content)
    return flat_root


def test_output_of_predict_is_not_ground_truth(predictions_root):
    dataset = stillhouse.load(predictions_root)
    assert list(dataset.splits) == ["unlabelled"]
    assert any("out.csv" in note for note in dataset.notes)


def test_output_of_predict_gives_labels_if_chosen(predictions_root):
    dataset = stillhouse.load(predictions_root, table="out.csv")
    assert dataset.classes == ["cat", "dog"]


def test_many_columns_take_linear_time(flat_root):
    extra_titles = "".join(f",c{index}" for index in range(30_000))
    cells = [label + ",x" * 30_000 for label in PETS]
    write_file(flat_root / "labels.csv", format_table(f"file,label{extra_titles}", NAMES, cells))
    start = time.process_time()
    dataset = stillhouse.load(flat_root)
    assert time.process_time() - start < 10  # quadratic time would be a minute
    assert dataset.classes == ["cat", "dog"]


def test_records_with_disjoint_keys_are_refused_before_padding(flat_root):
    records = [{"file": NAMES[index % 6], f"key{index}": 1} for index in range(2000)]
    write_file(flat_root / "labels.json", json.dumps(records))
    error = get_load_error(flat_root)
    assert error.reason == "row_length_mismatch"


def test_pattern_takes_labels_from_filenames(tmp_path):
    create_image_tree(tmp_path, "great_dane_1.png", "pug_2.png")
    labels = load_labels(tmp_path, pattern=r"^(.+)_\d")
    assert list(labels.values()) == ["great_dane", "pug"]


def test_webdataset_labels_come_from_cls_files(tmp_path):
    create_image_tree(tmp_path / "in", "a.png", "b.png")
    write_file(tmp_path / "in/a.cls", "1")
    write_file(tmp_path / "in/b.cls", "0\n")
    with tarfile.open(tmp_path / "train-000.tar", "w") as archive:
        archive.add(tmp_path / "in", ".")
    labels = load_labels(tmp_path / "train-000.tar")
    assert labels == {"a.png": "1", "b.png": "0"}


@pytest.mark.parametrize("name", TEXT_TABLES)
def test_fuzzed_table_loads_every_image_or_raises_a_stillhouse_error(root, name):
    generator = random.Random(name)
    content = write_file(root / name, TABLES[name]).read_bytes()
    insertions = [*(bytes([byte]) for byte in b',\n"\t[{}]\0\xff1'), b"001.png", b""]
    round_count = int(os.environ.get("STILLHOUSE_FUZZ_ROUNDS", 150))
    error_count = 0
    for _ in range(round_count):
        mutant = bytearray(content)
        for _ in range(generator.randint(1, 4)):
            start = generator.randrange(len(mutant) + 1)
            mutant[start : start + generator.choice([0, 1, 2, 9])] = generator.choice(insertions)
        write_file(root / name, bytes(mutant))
        try:
            labels = load_labels(root)
        except StillhouseError:
            error_count += 1
        else:
            assert labels.keys() == LABELS.keys()
    assert error_count < round_count
