"""The picture of `stillhouse inspect --grid`: uncropped example images, one row for each class."""

from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from stillhouse.data.codec.images import decode_image_with_max_value
from stillhouse.data.codec.records import OriginalImage, RecordBatch
from stillhouse.data.reader import SourceMetadata

MAX_EXAMPLE_CLASSES = 24
EXAMPLES_PER_CLASS = 8
UNLABELLED_ROW_COUNT = 4
MAX_TILE_SIDE = 224  # a larger image is scaled down
MIN_TILE_SIDE = 112  # a smaller image is magnified by an integer factor, without smoothing

_UNLABELLED_TITLE = "(unlabelled)"
_PADDING = 8
_TITLE_FONT_SIZE = 18
_CAPTION_FONT_SIZE = 12
_LINE_SPACING = 1.4
_BACKGROUND_COLOR = "#dddddd"  # distinct from images on white and on black


class Example(NamedTuple):
    tile: Image.Image
    name: str
    shape: tuple[int, ...]  # (H, W, C) in the source


class ExampleCollector:
    """Keeps the first images of each label. Their class names are known only after the stream."""

    def __init__(self, bit_depth: int | None) -> None:
        self._bit_depth = bit_depth
        # The number of tiles, by split and then by label as the source stores it.
        self._tile_counts: dict[str | None, Counter[str | None]] = defaultdict(Counter)
        self._batch_sizes: list[int] = []
        # For each batch, the tile and the original shape by the image's index in the batch.
        self._batch_tiles: list[dict[int, tuple[Image.Image, tuple[int, ...]]]] = []

    def add_batch(self, batch: RecordBatch) -> None:
        """Consume the next batch of the stream, which must have `originals`."""
        tiles = {}
        counts_by_label = self._tile_counts[batch.split]
        for index, original in enumerate(batch.originals or ()):
            label = None if batch.labels is None else str(batch.labels[index])
            if _has_capacity(counts_by_label, label):
                counts_by_label[label] += 1
                tiles[index] = _make_tile(original, self._bit_depth), original.shape
        self._batch_tiles.append(tiles)
        self._batch_sizes.append(len(batch))

    def group_by_class(self, metadata: SourceMetadata) -> dict[str, list[Example]]:
        """Return the examples by class name, in class order, and then the unlabelled ones.

        Training images come first, and other splits only complete a row.
        """
        if not self._batch_tiles:
            return {}
        examples_by_label = defaultdict(list)
        for split in metadata.splits.values():
            names = split.ids if split.files is None else split.files
            offset = 0
            for batch_index in split.batch_indices:
                for index, (tile, shape) in self._batch_tiles[batch_index].items():
                    row = offset + index
                    label = len(metadata.classes) if split.labels is None else split.labels[row]
                    examples_by_label[label].append(Example(tile, names[row], shape))
                offset += self._batch_sizes[batch_index]
        unlabelled_examples = examples_by_label.pop(len(metadata.classes), None)
        examples_by_class = {
            metadata.classes[label]: examples_by_label[label][:EXAMPLES_PER_CLASS]
            for label in sorted(examples_by_label)[:MAX_EXAMPLE_CLASSES]
        }
        if unlabelled_examples:
            examples_by_class[_UNLABELLED_TITLE] = unlabelled_examples
        return examples_by_class


def _has_capacity(counts_by_label: Counter[str | None], label: str | None) -> bool:
    if label is None:
        return counts_by_label[label] < UNLABELLED_ROW_COUNT * EXAMPLES_PER_CLASS
    if label not in counts_by_label:
        return len(counts_by_label) < MAX_EXAMPLE_CLASSES
    return counts_by_label[label] < EXAMPLES_PER_CLASS


def draw_example_grid(examples_by_class: dict[str, list[Example]]) -> np.ndarray:
    """Return uint8 (H, W, 3) rows of examples, each captioned with its name and original size."""
    rows = []
    for class_name, examples in examples_by_class.items():
        for start in range(0, len(examples), EXAMPLES_PER_CLASS):
            rows.append((class_name, examples[start : start + EXAMPLES_PER_CLASS]))
    tile_width = max(MIN_TILE_SIDE, *(example.tile.width for _, row in rows for example in row))
    column_count = max(len(row) for _, row in rows)
    grid_width = _PADDING + column_count * (tile_width + _PADDING)
    return np.concatenate([_draw_row(title, row, tile_width, grid_width) for title, row in rows])


def _draw_row(title: str, examples: list[Example], tile_width: int, row_width: int) -> np.ndarray:
    title_font = _load_font(_TITLE_FONT_SIZE)
    caption_font = _load_font(_CAPTION_FONT_SIZE)
    line_height = round(_CAPTION_FONT_SIZE * _LINE_SPACING)
    tile_top = _PADDING + round(_TITLE_FONT_SIZE * _LINE_SPACING)
    caption_top = tile_top + max(example.tile.height for example in examples) + 2
    canvas = Image.new("RGB", (row_width, caption_top + 2 * line_height), _BACKGROUND_COLOR)
    draw = ImageDraw.Draw(canvas)
    title = _truncate_text(title, title_font, row_width - 2 * _PADDING)
    draw.text((_PADDING, _PADDING), title, "black", title_font)
    for column, example in enumerate(examples):
        left = _PADDING + column * (tile_width + _PADDING)
        canvas.paste(example.tile, (left, tile_top))
        name = _truncate_text(example.name, caption_font, tile_width)
        size = f"{example.shape[0]}×{example.shape[1]}"
        draw.text((left, caption_top), name, "black", caption_font)
        draw.text((left, caption_top + line_height), size, "#555555", caption_font)
    return np.asarray(canvas)


def _make_tile(original: OriginalImage, bit_depth: int | None) -> Image.Image:
    pixels = original.content
    if isinstance(pixels, bytes):
        pixels, _ = decode_image_with_max_value(pixels, bit_depth, min_side=MAX_TILE_SIDE)
    tile = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    tile.thumbnail((MAX_TILE_SIDE, MAX_TILE_SIDE), Image.Resampling.LANCZOS)
    factor = -(-MIN_TILE_SIDE // max(tile.size))  # rounded up
    return tile.resize((tile.width * factor, tile.height * factor), Image.Resampling.NEAREST)


def _load_font(size: int) -> ImageFont.FreeTypeFont:
    """Load matplotlib's DejaVu Sans. Pillow's default font has only Latin characters."""
    from matplotlib import get_data_path

    return ImageFont.truetype(Path(get_data_path(), "fonts/ttf/DejaVuSans.ttf"), size)


def _truncate_text(text: str, font: ImageFont.FreeTypeFont, max_width: int) -> str:
    """Remove characters from the start of `text`, since a path ends with its distinctive part."""
    text = text if text.isprintable() else ascii(text)
    if len(text) <= max_width and font.getlength(text) <= max_width:
        return text
    text = text[-max_width // 4 :]  # few glyphs are narrower than 4 pixels
    while text and font.getlength(f"…{text}") > max_width:
        text = text[1:]
    return f"…{text}"
