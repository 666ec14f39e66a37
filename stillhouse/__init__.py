"""Turn labelled images into a tiny, accurate classifier by knowledge distillation."""

import os
from importlib import import_module
from typing import Any

# ONNX Runtime and the Hugging Face Hub client send telemetry unless these are set before import.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

# The module that defines each public name. It is imported on first access, so that a stage loads,
# and depends on, only the code that it runs.
_PUBLIC_MODULES = {
    "Dataset": "artifacts.dataset",
    "Split": "artifacts.dataset",
    "StillhouseError": "utils.errors",
    "load": "data.load",
    "save": "data.save",
    "shards": "data.shards",
    "to_arrays": "data.loaders.arrays",
    "Batches": "data.loaders.batches",
    "TorchDataset": "data.loaders.torch_dataset",
    "make_grid": "data.loaders.visualization",
    "save_image": "data.loaders.visualization",
    "predict": "inference.predict",
    "evaluate": "inference.evaluate",
}
__all__ = list(_PUBLIC_MODULES)


def __getattr__(name: str) -> Any:
    if name == "__version__":
        from importlib.metadata import PackageNotFoundError, version

        try:
            return version("stillhouse")
        except PackageNotFoundError:  # imported from a source tree that is not installed
            return "0+unknown"
    if name not in _PUBLIC_MODULES:
        raise AttributeError(f"module 'stillhouse' has no attribute {name!r}")
    return getattr(import_module(f"stillhouse.{_PUBLIC_MODULES[name]}"), name)
