"""The locations of training manifests, in a module that an idle run can import without NumPy."""

from pathlib import Path

from stillhouse.utils import paths

# The second output of release.dvc: the records of released models that must not be distributed.
MANIFEST_DIRECTORY = Path("data/manifests")
LEGACY_MANIFEST_DIRECTORY = paths.RELEASE_DIRECTORY / "seen"  # of version 0.2.0

_FINGERPRINT_LENGTH = 16


def get_manifest_path(dataset_fingerprint: str) -> Path:
    # The fingerprint comes from a model file, so it must not be able to name another directory.
    stem = "".join(filter(str.isalnum, dataset_fingerprint[:_FINGERPRINT_LENGTH]))
    return MANIFEST_DIRECTORY / f"{stem}.safetensors"
