"""Batched inference, with whole batches distributed over a CPU's threads."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from stillhouse.models.devices import DeviceContext

CPU_BATCH_PIXELS = 2**18  # small enough for a batch's activations to stay in the CPU cache
GPU_BATCH_PIXELS = 2**23


def run_inference(
    model: Callable[[Tensor], Tensor],
    images: Tensor,
    device_context: DeviceContext,
    *,
    thread_safe: bool,
    image_shape: tuple[int, ...] = (),
) -> Tensor:
    """Apply `model` to `images` in batches, and return the concatenated outputs on the CPU.

    The batch size is halved each time the device runs out of memory.

    Args:
        images: uint8 images (N, H, W, C), or a frozen encoder's output for them.
        thread_safe: Whether several threads may call `model` at once.
        image_shape: The images' (H, W, ...), which sets the batch size. Required if `images` is
            an encoder's output.
    """
    height, width = (image_shape or images.shape[1:])[:2]
    batch_pixels = CPU_BATCH_PIXELS if device_context.device.type == "cpu" else GPU_BATCH_PIXELS
    batch_size = max(1, batch_pixels // (height * width))

    @torch.no_grad()
    def run_batch(batch: Tensor) -> Tensor:
        return model(device_context.to_device(batch))

    while True:
        batches = images.split(batch_size)
        try:
            if thread_safe:
                return torch.cat(map_in_threads(run_batch, batches, device_context)).cpu()
            return torch.cat([run_batch(batch) for batch in batches]).cpu()
        except torch.OutOfMemoryError:
            batch_size = min(batch_size, len(images)) // 2
            if batch_size == 0:
                raise


def map_in_threads[Item, Result](
    function: Callable[[Item], Result],
    items: Sequence[Item],
    device_context: DeviceContext,
    force: bool = False,
) -> list[Result]:
    """Map `function` over `items` in a thread pool, each call with one intra-op thread.

    For small operations this is faster than intra-op parallelism, whose threads synchronize after
    each one. The calls are sequential on a GPU and, unless `force` is set, if there are fewer items
    than threads.
    """
    thread_count = torch.get_num_threads()
    has_too_few_items = len(items) < thread_count and not force
    if device_context.device.type != "cpu" or thread_count == 1 or has_too_few_items:
        return [function(item) for item in items]
    try:
        with ThreadPoolExecutor(
            thread_count, initializer=torch.set_num_threads, initargs=(1,)
        ) as executor:
            return list(executor.map(function, items))
    finally:
        # The initializer also changed the default for threads that start later.
        torch.set_num_threads(thread_count)
