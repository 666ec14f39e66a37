"""Interpreting the columns of one table: which holds the labels, and which the splits.

A label cell is an opaque string: it is never parsed, and only an empty cell is missing.
"""

import re
from dataclasses import dataclass, field
from pathlib import Path

from stillhouse.data.codec.pixel_tables import LABEL_COLUMNS
from stillhouse.data.codec.split_names import SPLIT_ALIASES, infer_split
from stillhouse.data.codec.strings import format_truncated_list
from stillhouse.data.formats.imagefolder.layout import split_words
from stillhouse.data.formats.imagefolder.path_index import fold_name
from stillhouse.data.formats.imagefolder.table_files import Table
from stillhouse.utils.errors import StillhouseError

Columns = dict[str, list[str]]

_LABEL_TITLE_PATTERN = re.compile(
    rf"({'|'.join(LABEL_COLUMNS)}|choice)([ _-]?(name|id|idx|index))?", re.IGNORECASE
)
_SPLIT_TITLE_PATTERN = re.compile(
    r"(data)?[ _]?(set|subset|usage|partition|phase|ml_use)|(.*[ _-]|data)?split([ _-].*|\d*)",
    re.IGNORECASE,
)
_METADATA_TITLE_PATTERN = re.compile(
    r"annotat(or|ion_id)|(cre|upd)ated_at|lead_time|k?fold|width|height|index|md5|sha\d*",
    re.IGNORECASE,
)
_NUMBER_PATTERN = re.compile(r"[-+]?\d*[.,]?\d+(e[-+]?\d+)?", re.IGNORECASE)
_SPREADSHEET_ERROR_PATTERN = re.compile(r"#N/A|#[A-Z/0]+[!?]")
_LABEL_LIST_PATTERN = re.compile(r"""[|;\n]|^[\[{(].*(["']\s*,?\s+["']|["'],["']|\d,\s*\d)""")
_FLAG_VALUES = {"": False, "0": False, "0.0": False, "false": False}
_FLAG_VALUES |= {"1": True, "1.0": True, "true": True}
_NO_SPLIT_CELLS = ("", "unassigned")  # the latter is AutoML's
_ONE_HOT_TITLE = "one-hot columns"


@dataclass
class TableAnnotations:
    """What one table says about the images, by their paths."""

    path: str
    label_column: str = ""
    labels: dict[str, str | None] = field(default_factory=dict)  # None for an empty cell
    splits: dict[str, str] = field(default_factory=dict)
    listed_paths: set[str] = field(default_factory=set)
    unmatched_cells: list[str] = field(default_factory=list)
    unused_columns: list[str] = field(default_factory=list)  # if none of them gave the labels
    empty_columns: list[str] = field(default_factory=list)  # if all unused columns are empty
    holds_boxes: bool = False  # bounding boxes of images that are in class directories


def list_named_splits(name: str) -> set[str]:
    """Return the splits that the words of a filename or a column title name."""
    words = split_words(name.lower().replace("trainval", "train_val")) + split_words(name)
    return set(filter(None, map(infer_split, [name, *words])))


def interpret_table(
    root: Path,
    relative_path: str,
    table: Table,
    image_paths: list[str | None],
    *,
    directory_classes: dict[str, str],
    column_option: str | int | None,
    read_labels: bool,
    directory_split_names: set[str],
) -> TableAnnotations:
    """Return the labels and splits in `table`.

    Args:
        image_paths: The image that each row names, or None if the source lacks it.
        directory_classes: The class of each image that is in a class directory.
        column_option: The title or number of the label column, if the user chose one.
        read_labels: False to read only the splits.
        directory_split_names: The splits that have directories, and so need no column.

    Raises:
        StillhouseError: If the label column is ambiguous, an image has several labels or splits,
            or a column that seems to hold splits cannot be used.
    """
    path = root / relative_path
    annotations = TableAnnotations(relative_path, listed_paths=set(filter(None, image_paths)))
    annotations.unmatched_cells = [
        cell for cell, image in zip(table.image_cells, image_paths, strict=True) if not image
    ]
    columns = dict(table.columns)
    chosen_title = _find_chosen_column(table, column_option)
    splits = _pop_split_column(path, columns, chosen_title)
    if splits is None:
        splits = [_infer_table_split(relative_path, table.sheet_name)] * len(image_paths)
    for image, split in zip(image_paths, splits, strict=True):
        if image and split and annotations.splits.setdefault(image, split) != split:
            raise StillhouseError(
                f"{path} assigns {image} to two splits. Keep one row for it.",
                reason="conflicting_splits",
            )

    title = chosen_title
    if read_labels and column_option is None:
        row_classes = [directory_classes.get(image or "") for image in image_paths]
        class_names = set(directory_classes.values())
        annotations.holds_boxes = all(row_classes) and _holds_boxes(table)
        if not annotations.holds_boxes:
            title = _select_label_column(path, table, columns, row_classes, class_names)
    labels = columns.pop(title) if title else None
    if "test" not in directory_split_names:
        _check_no_unused_split_column(path, columns, "validation" in directory_split_names)
    if labels and title and read_labels:
        annotations.label_column = title
        annotations.labels = _collect_labels(path, image_paths, labels)
    else:
        annotations.unused_columns = [
            title for title, cells in columns.items() if not _is_metadata(title, cells)
        ]
        if not any(any(columns[title]) for title in annotations.unused_columns):
            annotations.empty_columns = annotations.unused_columns
    return annotations


def _find_chosen_column(table: Table, column_option: str | int | None) -> str | None:
    if column_option is None:
        return None
    option = str(column_option)
    for title in table.columns:
        if fold_name(title) == fold_name(option):
            return title
    return table.title_by_number.get(int(option)) if option.isdecimal() else None


def _infer_table_split(relative_path: str, sheet_name: str) -> str | None:
    """Return the split that the sheet, the file or its directory is named after."""
    *directories, filename = relative_path.split("/")
    splits = list_named_splits(filename)
    if sheet_name.lower() in SPLIT_ALIASES:
        return SPLIT_ALIASES[sheet_name.lower()]
    if splits:
        return splits.pop() if len(splits) == 1 else None  # trainval.txt is neither
    return SPLIT_ALIASES.get(directories[-1].lower()) if directories else None


def _pop_split_column(
    path: Path, columns: Columns, label_title: str | None
) -> list[str | None] | None:
    """Remove the column of split names from `columns`, and return each row's split."""
    for title, cells in columns.items():
        if title == label_title or _LABEL_TITLE_PATTERN.fullmatch(title):
            continue
        values = {cell for cell in set(cells) if cell.lower() not in _NO_SPLIT_CELLS}
        unknown_values = sorted(value for value in values if value.lower() not in SPLIT_ALIASES)
        if values and not unknown_values:
            return [SPLIT_ALIASES.get(cell.lower()) for cell in columns.pop(title)]
        if unknown_values and _SPLIT_TITLE_PATTERN.fullmatch(title):
            raise _build_split_column_error(path, title, unknown_values)
    return None


def _check_no_unused_split_column(
    path: Path, columns: Columns, has_validation_directory: bool
) -> None:
    """Refuse a remaining column such as is_test, or one of train and holdout."""
    for title, cells in columns.items():
        values = set(cells) - {""}
        if not 1 < len(set(cells)) <= 4:
            continue
        if has_validation_directory and list_named_splits(title) == {"validation"}:
            continue  # Imagenette's is_valid repeats its directories
        is_flag = all(value.lower() in _FLAG_VALUES for value in values)
        has_split_title = bool(list_named_splits(title)) or "holdout" in title.lower()
        has_split_value = any(SPLIT_ALIASES.get(v.lower()) in ("train", "test") for v in values)
        if has_split_value or (is_flag and has_split_title):
            raise _build_split_column_error(path, title, sorted(values))


def _build_split_column_error(path: Path, title: str, values: list[str]) -> StillhouseError:
    return StillhouseError(
        f"{path} seems to have splits in its column {title!r}, but its values "
        f"({format_truncated_list(values, 4)}) cannot be used. Keep one split column, with the "
        "values train, validation, test or unlabelled; or remove it if it holds no splits.",
        reason="unknown_split",
    )


def _select_label_column(
    path: Path,
    table: Table,
    columns: Columns,
    row_classes: list[str | None],
    class_names: set[str],
) -> str | None:
    """Return the title of the label column. One-hot columns are merged in `columns` first."""
    candidates = {title: cells for title, cells in columns.items() if _may_be_labels(title, cells)}
    if not table.header and len(columns) == 1:
        # The list of a small split may have one class only.
        candidates |= {t: cells for t, cells in columns.items() if cells[0] and len({*cells}) == 1}
    titled = {t: cells for t, cells in candidates.items() if _LABEL_TITLE_PATTERN.fullmatch(t)}
    if table.header and not titled:
        candidates = _merge_one_hot_columns(path, columns, candidates)

    folded_names = set(map(fold_name, class_names))
    is_in_class_directories = all(row_classes)
    candidates = titled or candidates
    same_partition = {
        title: cells
        for title, cells in candidates.items()
        if is_in_class_directories and _is_same_partition(cells, row_classes)
    }
    same_names = {
        title: cells
        for title, cells in candidates.items()
        if {fold_name(cell) for cell in set(cells) if cell} <= folded_names
    }
    candidates = same_partition or same_names or candidates
    if not candidates:
        return None

    # Columns such as class_id and class_name are equivalent; prefer the names.
    first_title, *other_titles = sorted(
        candidates, key=lambda title: bool(_NUMBER_PATTERN.fullmatch(candidates[title][0]))
    )
    if not all(_is_same_partition(candidates[first_title], candidates[t]) for t in other_titles):
        raise StillhouseError(
            f"{path} may have its labels in any of these columns: "
            f"{format_truncated_list(candidates, 20)}. Choose one with `--column`, `column=` or "
            "`data.column`.",
            reason="ambiguous_label_column",
        )
    return first_title


def _holds_boxes(table: Table) -> bool:
    """Return whether the table is a headerless list of bounding boxes, as Tiny ImageNet's are."""
    cells = {cell for column in table.columns.values() for cell in column}
    is_numeric = all(map(_NUMBER_PATTERN.fullmatch, cells))
    return not table.header and len(table.columns) == 4 and is_numeric


def _is_same_partition(first: list, second: list) -> bool:
    """Return whether two columns group the rows identically, whatever they call the groups."""
    return len(set(zip(first, second, strict=True))) == len(set(first)) == len(set(second))


def _is_metadata(title: str, cells: list[str]) -> bool:
    """Return whether a column is known not to hold labels: a row number, a size or the like."""
    if _METADATA_TITLE_PATTERN.fullmatch(title) or (title.isdigit() and not any(cells)):
        return True
    is_identifier = title.lower() == "id" or (title.isdigit() and all(map(str.isdigit, cells)))
    return is_identifier and len(set(cells)) == len(cells)


def _may_be_labels(title: str, cells: list[str]) -> bool:
    values = set(cells) - {""}
    if _LABEL_TITLE_PATTERN.fullmatch(title):
        return bool(values)
    if not values or title.lower() == "id" or _METADATA_TITLE_PATTERN.fullmatch(title):
        return False
    numbers = set(filter(_NUMBER_PATTERN.fullmatch, values))
    is_measurement = any(not re.fullmatch(r"-?\d+([.,]0+)?", number) for number in numbers)
    is_mostly_unique = len(values) == len(cells) > 3 or len(values) > max(20, len(cells) // 2)
    is_constant_number = len(values) == 1 and bool(numbers)
    return not (is_measurement or is_mostly_unique or is_constant_number)


def _merge_one_hot_columns(path: Path, columns: Columns, candidates: Columns) -> Columns:
    """Replace the 0/1 columns by one column of their titles, and return the new candidates."""
    flag_columns = {
        title: cells
        for title, cells in columns.items()
        if any(cells)
        and all(cell.lower() in _FLAG_VALUES for cell in set(cells))
        and not (title.lower().startswith("is") and list_named_splits(title))
    }
    if len(flag_columns) < 2:
        return candidates
    row_titles: list[list[str]] = [[] for _ in next(iter(flag_columns.values()))]
    for title, cells in flag_columns.items():
        if SPLIT_ALIASES.get(title.lower()) == "unlabelled":  # Roboflow's column Unlabeled
            continue
        for titles, cell in zip(row_titles, cells, strict=True):
            if _FLAG_VALUES[cell.lower()]:
                titles.append(title)
    others = {title: cells for title, cells in candidates.items() if title not in flag_columns}
    if any(len(titles) > 1 for titles in row_titles):
        if others:
            return candidates
        raise StillhouseError(
            f"{path} marks some images in several of the columns "
            f"{format_truncated_list(flag_columns, 20)}. Stillhouse takes one class for each "
            "image: keep one mark, or choose a column with `--column`.",
            reason="multi_label",
        )
    for title in flag_columns:
        del columns[title]
    columns[_ONE_HOT_TITLE] = ["".join(titles) for titles in row_titles]
    return others | {_ONE_HOT_TITLE: columns[_ONE_HOT_TITLE]}


def _collect_labels(
    path: Path, image_paths: list[str | None], cells: list[str]
) -> dict[str, str | None]:
    values = set(cells)
    label_lists = {value for value in values if _is_label_list(value, values)}
    labels: dict[str, str | None] = {}
    for image, cell in zip(image_paths, cells, strict=True):
        if not image:
            continue
        first_label = labels.setdefault(image, cell or None)
        if cell in label_lists or first_label != (cell or None):
            label_text = (
                repr(cell) if cell in label_lists else f"{first_label or ''!r} and {cell!r}"
            )
            raise StillhouseError(
                f"{path} gives {image} more than one label: {label_text}. Stillhouse takes one "
                "class for each image: keep one, or rename the class if that is a single name.",
                reason="multi_label",
            )
        if cell.startswith("#") and _SPREADSHEET_ERROR_PATTERN.fullmatch(cell):
            raise StillhouseError(
                f"{path} has the spreadsheet error {cell} as the label of {image}. Enter its "
                "label, or empty the cell.",
                reason="missing_label",
            )
    return labels


def _is_label_list(cell: str, column_values: set[str]) -> bool:
    """Return whether `cell` holds several labels.

    Commas and spaces also occur inside names (1,000 and Boeing 707), so they separate labels only
    if the parts are labels of other rows.
    """
    if _LABEL_LIST_PATTERN.search(cell):
        return True
    if "," in cell and not re.fullmatch(r"\d{1,3}(,\d{3})+|\d+,0+", cell):
        parts = [part.strip() for part in cell.split(",")]
        return any(part in column_values for part in parts if part)
    words = cell.split()
    return len(words) > 1 and all(word in column_values for word in words)
