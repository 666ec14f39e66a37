"""The baselines of benchmarks/photos.py. They run without Stillhouse, and print one line of JSON.

python photos.py fastai|timm ARRAYS.npz ARCHITECTURE PASS_COUNT LEARNING_RATE
python photos.py predict IMAGE_DIRECTORY MODEL.onnx
"""

import json
import sys
import time
from importlib import import_module
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import v2

BATCH_SIZE = 64
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
NORMALIZE = v2.Compose(
    [v2.ToDtype(torch.float32, scale=True), v2.Normalize(IMAGENET_MEAN, IMAGENET_STD)]
)

Arrays = dict[str, np.ndarray]  # SPLIT_images (uint8 N×H×W×C) and SPLIT_labels for each split


def train_with_fastai(
    arrays: Arrays, architecture: str, pass_count: int, learning_rate: float
) -> nn.Module:
    """Run `fine_tune` with fastai's standard augmentation. The first pass trains only the head."""
    from fastai.vision import all as fastai

    images = np.concatenate([arrays["train_images"], arrays["validation_images"]])
    labels = np.concatenate([arrays["train_labels"], arrays["validation_labels"]])
    validation_indices = range(len(arrays["train_labels"]), len(labels))
    data_block = fastai.DataBlock(
        (fastai.ImageBlock, fastai.CategoryBlock),
        get_x=lambda index: images[index],
        get_y=lambda index: labels[index],
        splitter=fastai.IndexSplitter(validation_indices),
        batch_tfms=fastai.aug_transforms(),
    )
    loaders = data_block.dataloaders(list(range(len(labels))), bs=BATCH_SIZE, num_workers=0)
    learner = fastai.vision_learner(loaders, architecture)
    learner.model.to(memory_format=torch.channels_last)
    with learner.no_bar(), learner.no_logging():
        learner.fine_tune(pass_count - 1, learning_rate)
    return learner.model


def train_with_timm(
    arrays: Arrays, architecture: str, pass_count: int, learning_rate: float
) -> nn.Module:
    """Run AdamW with a one-cycle schedule, label smoothing and the preset's augmentation."""
    import timm

    images = torch.from_numpy(arrays["train_images"]).permute(0, 3, 1, 2)
    labels = torch.from_numpy(arrays["train_labels"])
    model = timm.create_model(architecture, pretrained=True, num_classes=int(labels.max()) + 1)
    model.to(memory_format=torch.channels_last)
    augment = v2.Compose(
        [v2.RandomResizedCrop(images.shape[2:], scale=(0.4, 1)), v2.RandomHorizontalFlip()]
    )
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05, fused=True)
    steps_per_pass = len(labels) // BATCH_SIZE
    scheduler = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, learning_rate, total_steps=pass_count * steps_per_pass, pct_start=0.1
    )
    for _ in range(pass_count):
        for indices in torch.randperm(len(labels)).split(BATCH_SIZE)[:steps_per_pass]:
            batch = NORMALIZE(torch.stack([augment(image) for image in images[indices]]))
            logits = model(batch.contiguous(memory_format=torch.channels_last))
            optimizer.zero_grad()
            nn.functional.cross_entropy(logits, labels[indices], label_smoothing=0.1).backward()
            optimizer.step()
            scheduler.step()
    return model


@torch.no_grad()
def compute_accuracy(model: nn.Module, arrays: Arrays, split: str) -> float:
    model.eval()
    images = torch.from_numpy(arrays[f"{split}_images"]).permute(0, 3, 1, 2)
    logits = torch.cat([model(NORMALIZE(batch)) for batch in images.split(BATCH_SIZE)])
    return float((logits.argmax(1).numpy() == arrays[f"{split}_labels"]).mean())


def measure_training(
    library: str, arrays_file: str, architecture: str, pass_count: str, learning_rate: str
) -> dict[str, float]:
    train = {"fastai": train_with_fastai, "timm": train_with_timm}[library]
    # Imports are not timed, on either side.
    import_module("timm")
    if library == "fastai":
        import_module("fastai.vision.all")

    torch.manual_seed(0)
    start_time = time.perf_counter()
    arrays = dict(np.load(arrays_file))
    model = train(arrays, architecture, int(pass_count), float(learning_rate))
    seconds = time.perf_counter() - start_time
    return {
        "seconds": seconds,
        "validation_accuracy": compute_accuracy(model, arrays, "validation"),
        "test_accuracy": compute_accuracy(model, arrays, "test"),
    }


class ImageFileDataset(Dataset):
    """Decodes each file in a directory at full resolution with Pillow, and then resizes it."""

    def __init__(self, directory: Path, size: tuple[int, int]) -> None:
        self._files = sorted(directory.iterdir())
        self._resize = v2.Resize(size)

    def __len__(self) -> int:
        return len(self._files)

    def __getitem__(self, index: int) -> np.ndarray:
        return np.array(self._resize(Image.open(self._files[index]).convert("RGB")))


def measure_prediction(image_directory: str, model_file: str) -> dict[str, float]:
    """Run the ONNX model on batches from a DataLoader with one worker for each core."""
    import onnxruntime

    start_time = time.perf_counter()
    options = onnxruntime.SessionOptions()
    # Spinning threads would take CPU time from the DataLoader's workers.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(model_file, options)
    _, height, width, _ = session.get_inputs()[0].shape
    dataset = ImageFileDataset(Path(image_directory), (height, width))
    # With the default start method, forkserver, each worker would import torch again.
    loader = DataLoader(
        dataset, batch_size=8, num_workers=torch.get_num_threads(), multiprocessing_context="fork"
    )
    for batch in loader:
        session.run(None, {"images": batch.numpy()})
    return {"seconds": time.perf_counter() - start_time}


def main(mode: str, *arguments: str) -> None:
    if mode == "predict":
        measurement = measure_prediction(*arguments)
    else:
        measurement = measure_training(mode, *arguments)
    print(json.dumps(measurement))


if __name__ == "__main__":
    main(*sys.argv[1:])
