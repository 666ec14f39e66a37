"""Writing a dataset as `SPLIT/CLASS/NAME.png`, as torchvision and FATE read it."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from stillhouse.artifacts.dataset import Dataset
from stillhouse.data.codec.manifest import MANIFEST_FILENAME, Manifest
from stillhouse.data.codec.png import encode_pngs
from stillhouse.data.codec.strings import deduplicate_names, sanitize_filename
from stillhouse.data.formats.imagefolder.layout import make_class_directory_names
from stillhouse.data.formats.imagefolder.path_index import get_stem

SINGLE_FILE_SUFFIXES = ()


def write_dataset(dataset: Dataset, path: Path) -> None:
    """Fill the directory `path` with the images and a manifest that maps each file to its id."""
    class_directories = make_class_directory_names(dataset.classes)
    id_by_file = {}
    for split_name, split in dataset.splits.items():
        if split.labels is None:
            (path / split_name).mkdir()
            parents = [split_name] * len(split)
        else:
            _create_class_directories(path / split_name, class_directories, split.labels)
            labels = split.labels.tolist()
            parents = [f"{split_name}/{class_directories[label]}" for label in labels]
        safe_stems = (sanitize_filename(get_stem(image_id)) for image_id in split.ids)
        stems = deduplicate_names(safe_stems, ignore_case=True)
        records = zip(parents, stems, split.ids, encode_pngs(split.images), strict=True)
        for parent, stem, image_id, content in records:
            relative_path = f"{parent}/{stem}.png"
            id_by_file[relative_path] = image_id
            with open(f"{path}/{relative_path}", "xb", buffering=2**12) as file:  # noqa: PTH123
                file.write(content)
    manifest = Manifest.from_dataset(dataset, "imagefolder")
    manifest = replace(manifest, files=list(dataset.splits), ids=id_by_file)
    (path / MANIFEST_FILENAME).write_bytes(manifest.to_bytes())


def _create_class_directories(parent: Path, names: list[str], labels: np.ndarray) -> None:
    image_counts = np.bincount(labels, minlength=len(names))
    for name, image_count in zip(names, image_counts, strict=True):
        (parent / name).mkdir(parents=True)
        # git and DVC drop empty directories, which would renumber the later classes.
        if not image_count:
            (parent / name / ".keep").touch()
