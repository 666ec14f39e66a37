"""Running the fetch and prepare stages on images/, inside the fixture `source_workspace`."""

from pathlib import Path
from types import SimpleNamespace

from stillhouse.artifacts.prepared import load_prepared_dataset
from stillhouse.config.data import DataConfig
from stillhouse.tasks.fetch import run_fetch
from stillhouse.tasks.prepare import run_prepare
from stillhouse.utils.paths import PREPARED_DIRECTORY


def write_source_image(image, relative_path, **save_options):
    path = Path("images", relative_path)
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **save_options)


def get_class_name(index):
    return "ab"[index % 2]


def run_data_stages(unlabelled="none.yaml", **options):
    config = SimpleNamespace(data=DataConfig(source="images", unlabelled=unlabelled, **options))
    run_fetch(config)
    run_prepare(config)
    return load_prepared_dataset(PREPARED_DIRECTORY)
