"""Combining directories, tables and filenames into one split and class for each image."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from unicodedata import normalize

from stillhouse.data.codec.labels import MISSING_LABEL_PATTERN
from stillhouse.data.codec.records import SourceFiles
from stillhouse.data.codec.strings import format_truncated_list
from stillhouse.data.codec.text_tables import read_text, strip_cell
from stillhouse.data.formats.imagefolder import derived_images, layout
from stillhouse.data.formats.imagefolder.annotations import AnnotationReader
from stillhouse.data.formats.imagefolder.label_tables import TableAnnotations
from stillhouse.data.formats.imagefolder.path_index import IMAGE_SUFFIX_PATTERN, fold_name
from stillhouse.utils.errors import StillhouseError

_TABLE_OPTION = "`--table`, `table=` or `data.table`"


@dataclass
class LabelAssignment:
    splits: dict[str, str | None]  # by path, for every image that is read
    classes: dict[str, str]  # by path, for the labelled images


def assign_labels(
    source: SourceFiles, root: Path, tree: layout.ImageTree, is_export: bool
) -> LabelAssignment:
    """Return the split and class of each image, and describe their origin in `source.notes`.

    A pattern, `.cls` files or a chosen table or column override the class directories. Otherwise
    tables and directories must agree. The directories of an export are taken as they are.

    Raises:
        StillhouseError: If the source can be read in several ways, or contradicts itself.
    """
    if not source.read_labels:
        return LabelAssignment(dict.fromkeys(source.relative_paths), {})
    if not is_export:
        tree = derived_images.exclude_derived_images(source, root, tree)
    directories, layout_error = _read_directories(root, tree, is_export)
    paths = list(directories.splits)
    explicit_labels = _read_pattern_labels(source, paths) or _read_sidecar_labels(source, paths)
    options = source.options
    has_chosen_table = options.column is not None or options.table not in (None, "none")
    # The directory classes that the tables must agree with.
    binding_classes = {} if explicit_labels or has_chosen_table else directories.classes

    reader = AnnotationReader(source, directories.splits, binding_classes, bool(explicit_labels))
    tables = reader.read_annotations()
    _check_tables_agree(source.root, tables)
    _reconcile_with_directories(source.root, tables, binding_classes)
    table_labels = {
        path: label for table in tables for path, label in table.labels.items() if label
    }
    if layout_error and not explicit_labels and not table_labels:
        raise layout_error

    directory_classes: dict[str, str]
    if explicit_labels:
        directory_classes = {}
    elif has_chosen_table and table_labels:
        # The table may cover only one split, and leave the others to their class directories.
        listed_paths = {path for table in tables for path in table.labels}
        class_names = set(table_labels.values())
        directory_classes = {}
        if not class_names.isdisjoint(directories.classes.values()):
            directory_classes = {
                path: name for path, name in directories.classes.items() if path not in listed_paths
            }
    else:
        directory_classes = directories.classes
    assignment = LabelAssignment(
        dict(directories.splits), explicit_labels or table_labels | directory_classes
    )
    if not directory_classes:
        _infer_splits_from_directory_names(tree, assignment)

    if not explicit_labels:
        _note_label_origins(source, tables, bool(directory_classes))
    _apply_table_splits(source, tables, assignment)
    _note_unmatched(source, tables, assignment, bool(explicit_labels) or has_chosen_table)
    if not is_export:
        _unify_class_spellings(source, assignment, set(directory_classes.values()))
        _check_held_out_classes(root, assignment)
    return assignment


def _read_directories(
    root: Path, tree: layout.ImageTree, is_export: bool
) -> tuple[LabelAssignment, StillhouseError | None]:
    """Return what the directories say, and the error to raise if the labels depend on them."""
    layout_error = None
    try:
        split_and_class_by_directory = layout.interpret_directories(set(tree), root, is_export)
        if not is_export:
            derived_images.check_no_parallel_trees(root, tree)
    except StillhouseError as error:
        layout_error = error
        split_and_class_by_directory = {
            directory: layout.SplitAndClass(layout.infer_directory_split(directory), None)
            for directory in tree
        }
    assignment = LabelAssignment({}, {})
    for directory, paths in tree.items():
        split, class_name = split_and_class_by_directory[directory]
        assignment.splits.update(dict.fromkeys(paths, split))
        if class_name:
            assignment.classes.update(dict.fromkeys(paths, class_name))
    return assignment, layout_error


def _infer_splits_from_directory_names(tree: layout.ImageTree, assignment: LabelAssignment) -> None:
    """Take a split from a directory such as pets-test-000, unless its name is a class name."""
    class_words = {tuple(layout.split_words(name)) for name in set(assignment.classes.values())}
    for directory, paths in tree.items():
        names = tuple(
            name for name in directory if tuple(layout.split_words(name)) not in class_words
        )
        split = layout.infer_directory_split(names)
        if split in ("validation", "test") and assignment.splits[paths[0]] is None:
            assignment.splits.update(dict.fromkeys(paths, split))


def _read_pattern_labels(source: SourceFiles, paths: list[str]) -> dict[str, str]:
    pattern = source.options.pattern
    if not pattern:
        return {}
    search = re.compile(pattern).search
    labels = {}
    for path in paths:
        match = search(path if "/" in pattern else path.rpartition("/")[2])
        if match and match[1]:
            labels[path] = match[1]
    if not labels:
        raise StillhouseError(
            f"The pattern {pattern} finds no label in the file names of {source.root}. Write a "
            f"regular expression for names such as {paths[0].rpartition('/')[2]}.",
            reason="pattern_unmatched",
        )
    source.notes.append(f"Labels: from the file names, by the pattern {pattern}.")
    return labels


def _read_sidecar_labels(source: SourceFiles, paths: list[str]) -> dict[str, str]:
    """Read WebDataset's labels, each of which is in a .cls file with the image's stem."""
    sidecars = {path for path in source.other_paths if path.endswith(".cls")}
    if not sidecars or source.options.table:
        return {}
    labels = {}
    for path in paths:
        sidecar = IMAGE_SUFFIX_PATTERN.sub(".cls", path)
        label = strip_cell(read_text(source.root / sidecar)) if sidecar in sidecars else ""
        if label:
            labels[path] = label
    if labels:
        source.other_paths[:] = [path for path in source.other_paths if path not in sidecars]
        source.notes.append("Labels: from the .cls file beside each image.")
    return labels


def _check_tables_agree(root: Path, tables: list[TableAnnotations]) -> None:
    first_labels: dict[str, tuple[str, str]] = {}
    first_splits: dict[str, tuple[str, str]] = {}
    for table in tables:
        for first_values, values in ((first_labels, table.labels), (first_splits, table.splits)):
            for path, value in values.items():
                if not value:
                    continue
                first_value, first_table = first_values.setdefault(path, (value, table.path))
                if first_value != value:
                    table_paths = format_truncated_list([table.path for table in tables], 10)
                    raise StillhouseError(
                        f"The tables in {root} disagree: {path} is {first_value} in {first_table} "
                        f"and {value} in {table.path}. Correct one, or choose by name or glob "
                        f"pattern with {_TABLE_OPTION}: {table_paths}.",
                        reason="conflicting_tables",
                    )


def _reconcile_with_directories(
    root: Path, tables: list[TableAnnotations], directory_classes: dict[str, str]
) -> None:
    """Replace each table label, which may be a number, with the name of its class directory.

    Raises:
        StillhouseError: If the tables and the directories give an image different classes.
    """
    rows = [
        (table, path, label)
        for table in tables
        for path, label in table.labels.items()
        if label and path in directory_classes
    ]
    pair_counts = Counter((directory_classes[path], label) for _, path, label in rows)
    # In ascending order of count, so that each class keeps its most frequent label.
    label_by_class = dict(sorted(pair_counts, key=pair_counts.__getitem__))
    is_one_to_one = len(set(label_by_class.values())) == len(label_by_class)
    folded_classes = set(map(fold_name, label_by_class))
    for table, path, label in rows:
        class_name = directory_classes[path]
        if fold_name(label) == fold_name(class_name):
            continue
        # 7 for bird, or Great Dane for n02109047-Great_Dane; but not cat for 2024-05-01.
        is_alias = set(layout.split_words(label)) <= set(layout.split_words(class_name))
        is_consistent = is_one_to_one and label == label_by_class[class_name]
        if is_alias and is_consistent and fold_name(label) not in folded_classes:
            continue
        directory_option = "`--table none`"
        if any(table.splits for table in tables):  # which `none` would discard
            directory_option = "`--pattern '([^/]+)/[^/]+$'`"
        label_paths = {table.path for table in tables if table.labels}
        table_pattern = table.path if len(label_paths) == 1 else f"'*{Path(table.path).suffix}'"
        raise StillhouseError(
            f"{root / table.path} disagrees with the class directories: it labels {path} as "
            f"{label}. Use `--table {table_pattern}` for the table's labels, or {directory_option} "
            "for the directories' (in params.yaml, these options are under `data`).",
            reason="conflicting_labels",
        )
    class_by_label = {label: class_name for class_name, label in label_by_class.items()}
    for table in tables:
        table.labels = {
            path: label and class_by_label.get(label, label) for path, label in table.labels.items()
        }


def _apply_table_splits(
    source: SourceFiles, tables: list[TableAnnotations], assignment: LabelAssignment
) -> None:
    origins = ["the directories"] if any(assignment.splits.values()) else []
    for table in tables:
        has_several_splits = len(set(table.splits.values())) > 1
        for path, split in table.splits.items():
            directory_split = assignment.splits[path]
            # Validation images are often listed out of the training directory.
            if directory_split is None or (directory_split, split) == ("train", "validation"):
                assignment.splits[path] = split
            elif split not in (directory_split, "validation") and (
                has_several_splits or directory_split == "train"
            ):
                raise StillhouseError(
                    f"{source.root / table.path} assigns {path} to {split}, but its directory "
                    f"assigns it to {directory_split}. Correct one of them.",
                    reason="conflicting_splits",
                )
        if table.splits:
            origins.append(table.path)
    if origins:
        source.notes.append(f"Splits: from {format_truncated_list(origins, 5)}.")
    else:
        source.notes.append("Splits: the source has none.")


def _note_label_origins(
    source: SourceFiles, tables: list[TableAnnotations], uses_directories: bool
) -> None:
    origins = ["the class directories"] if uses_directories else []
    origins += [f"{table.path} ({table.label_column})" for table in tables if table.labels]
    if origins:
        source.notes.append(f"Labels: from {format_truncated_list(origins, 5)}.")
    else:
        source.notes.append(
            "Labels: none. A table beside the images can give them, or a pattern for their "
            "file names."
        )
    labels = {label for table in tables for label in table.labels.values() if label}
    null_markers = sorted(filter(MISSING_LABEL_PATTERN.fullmatch, labels))
    if null_markers:
        source.notes.append(
            f"Read as class names: {', '.join(null_markers)}. Only an empty cell means no label."
        )


def _note_unmatched(
    source: SourceFiles,
    tables: list[TableAnnotations],
    assignment: LabelAssignment,
    has_chosen_labels: bool,
) -> None:
    def add_note(description: str, items: list[str]) -> None:
        if items:
            source.notes.append(f"{description}: {format_truncated_list(items)}.")

    for table in tables:
        add_note(f"Rows of {table.path} without a file", table.unmatched_cells)
    if tables:
        listed_paths = set().union(*(table.listed_paths for table in tables))
        unlisted_paths = [
            path
            for path, split in assignment.splits.items()
            if path not in listed_paths and not (split and path in assignment.classes)
        ]
        add_note("Files without a row", unlisted_paths)
    if has_chosen_labels:
        unlabelled_paths = [path for path in assignment.splits if path not in assignment.classes]
        add_note("Files without a label", unlabelled_paths)


def _unify_class_spellings(
    source: SourceFiles, assignment: LabelAssignment, directory_names: set[str]
) -> None:
    """Merge Unicode forms of a name, and directories of different splits that differ in case.

    Raises:
        StillhouseError: For other names that differ only in case, unless they are single letters.
    """
    counts = Counter(
        (assignment.splits[path] or "train", name) for path, name in assignment.classes.items()
    )
    # The commonest spelling in the training split comes first.
    splits_by_spelling: dict[str, dict[str, set[str]]] = {}
    for split, name in sorted(counts, key=lambda key: (key[0] != "train", -counts[key], key)):
        spellings = splits_by_spelling.setdefault(fold_name(name), {})
        spellings.setdefault(normalize("NFC", name), set()).add(split)

    directory_names = {normalize("NFC", name) for name in directory_names}
    canonical_names = {}
    for spellings in splits_by_spelling.values():
        first_spelling = next(iter(spellings))
        share_a_split = sum(map(len, spellings.values())) > len(set().union(*spellings.values()))
        can_merge = not share_a_split and directory_names.issuperset(spellings)
        if len(spellings) > 1 and can_merge:
            source.notes.append(f"Read {' and '.join(spellings)} as one class.")
        elif len(spellings) > 1 and len(first_spelling) > 1:  # a and A may well be two classes
            raise StillhouseError(
                f"{source.root} has classes that differ only in case: {', '.join(spellings)}. "
                "Spell them identically if they are one class, or rename one.",
                reason="ambiguous_label",
            )
        for spelling in spellings:
            canonical_names[spelling] = first_spelling if can_merge else spelling
    new_names = {name: canonical_names[normalize("NFC", name)] for _, name in counts}
    assignment.classes = {path: new_names[name] for path, name in assignment.classes.items()}


def _check_held_out_classes(root: Path, assignment: LabelAssignment) -> None:
    classes_by_split: dict[str, set[str]] = {}
    for path, name in assignment.classes.items():
        classes_by_split.setdefault(assignment.splits[path] or "train", set()).add(name)
    training_classes = classes_by_split.get("train", set())
    for split in ("validation", "test"):
        classes = classes_by_split.get(split)
        if len(training_classes) > 1 and classes and classes.isdisjoint(training_classes):
            raise StillhouseError(
                f"The {split} split of {root} shares no class with training: it has "
                f"{format_truncated_list(sorted(classes))}, and training has "
                f"{format_truncated_list(sorted(training_classes))}. Use the same class names, or "
                "name the directory unlabelled.",
                reason="class_mismatch",
            )
