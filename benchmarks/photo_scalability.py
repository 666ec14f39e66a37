"""Whole runs of the preset `photos`, on dataset sizes that it was not tuned for.

    python -m benchmarks.photo_scalability PHOTO_DIRECTORY [BENCHMARK...]

The datasets are random crops of the images in PHOTO_DIRECTORY. Each command runs once.
"""

import argparse
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image

from benchmarks.commands import Command, measure_command
from benchmarks.measurement import Benchmark, BenchmarkResult, run_benchmarks

RESIZED_SIDE = 320
CROP_SIDE = 192
LABEL_TABLE_CLASS_COUNT = 100
LOAD_SCRIPT = "import sys, stillhouse; stillhouse.load(sys.argv[1], size=32)"

# The preset would take hours on 100,000 images. These small networks read the same stored pixels.
SMALL_NETWORK = "architecture: 'timm:mobilenetv3_small_050.lamb_in1k', size: 64, epochs: 1"
SMALL_NETWORK_OVERRIDES = (
    f"teacher={{{SMALL_NETWORK}, taps: []}}",
    f"students.micro={{{SMALL_NETWORK}}}",
    "students.mobile=null",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photo_directory", type=Path, help="has a subdirectory for each class")
    parser.add_argument("names", nargs="*", help="the benchmarks to run; all by default")
    options = parser.parse_args()
    photo_files = sorted(options.photo_directory.glob("*/*"))
    if not photo_files:
        parser.error(f"{options.photo_directory} has no subdirectory with images.")
    benchmarks: dict[str, Benchmark] = {
        "few": partial(measure_photo_pipeline, photo_files, 100),
        "many": partial(measure_photo_pipeline, photo_files, 100_000, SMALL_NETWORK_OVERRIDES),
        "table": partial(measure_label_table, 1_000_000),
    }
    run_benchmarks(benchmarks, options.names)


def measure_photo_pipeline(
    photo_files: Sequence[Path], image_count: int, overrides: Sequence[str] = ()
) -> Iterator[BenchmarkResult]:
    """Time each command from `init` to `predict`. `overrides` are values for `run --set`."""
    with TemporaryDirectory() as directory:
        source = Path(directory, "images")
        workspace = Path(directory, "workspace")
        write_random_crops(photo_files, source, image_count)
        title = f"{image_count:,} photos"
        init_command: Command = ["stillhouse", "init", workspace, "--source", source]
        yield measure_command(f"{title}: init", init_command, Path(directory))

        set_options = [f"--set={override}" for override in overrides]
        commands: dict[str, Command] = {
            "run, up to prepare": ["stillhouse", "run", "prepare", *set_options],
            "run, remaining stages": ["stillhouse", "run"],
            "run, all stages cached": ["stillhouse", "run"],
            "dvc repro, all stages cached": ["dvc", "repro"],
            "predict": ["stillhouse", "predict", "models/micro.onnx", source],
            "load at 32×32": ["python", "-c", LOAD_SCRIPT, source],
        }
        for name, command in commands.items():
            yield measure_command(f"{title}: {name}", command, workspace)


def write_random_crops(
    photo_files: Sequence[Path], output_directory: Path, image_count: int
) -> None:
    """Write `image_count` rotated crops, spread evenly over `photo_files`, in class directories."""
    rng = np.random.default_rng(0)
    photo_count = min(image_count, len(photo_files))
    for photo_index, crop_indices in enumerate(np.array_split(np.arange(image_count), photo_count)):
        photo_file = photo_files[photo_index * len(photo_files) // photo_count]
        class_directory = output_directory / photo_file.parent.name
        class_directory.mkdir(parents=True, exist_ok=True)
        photo = Image.open(photo_file).resize((RESIZED_SIDE, RESIZED_SIDE))
        for crop_index in crop_indices:
            left, top = rng.integers(RESIZED_SIDE - CROP_SIDE, size=2).tolist()
            crop = photo.crop((left, top, left + CROP_SIDE, top + CROP_SIDE))
            crop.rotate(90 * int(rng.integers(4))).save(class_directory / f"{crop_index}.jpg")


def measure_label_table(image_count: int) -> Iterator[BenchmarkResult]:
    """Time `inspect` with and without a label table.

    The images are hard links to one 4×4 file for each class, so that decoding takes little time.
    """
    with TemporaryDirectory() as directory:
        source = Path(directory, "images")
        image_directory = source / "train"
        image_directory.mkdir(parents=True)
        table_lines = ["id,label\n"]
        for index in range(image_count):
            label = index % LABEL_TABLE_CLASS_COUNT
            image_file = image_directory / f"{index}.png"
            if index < LABEL_TABLE_CLASS_COUNT:
                Image.new("L", (4, 4), label).save(image_file)
            else:
                image_file.hardlink_to(image_directory / f"{label}.png")
            table_lines.append(f"{index},class {label}\n")
        (source / "train.csv").write_text("".join(table_lines))

        for table in ("train.csv", "none"):
            task = f"{image_count:,} files: inspect --table {table}"
            command: Command = ["stillhouse", "inspect", source, "--table", table]
            yield measure_command(task, command, Path(directory))


if __name__ == "__main__":
    main()
