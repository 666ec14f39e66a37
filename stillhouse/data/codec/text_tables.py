"""The reader for all delimited text: one encoding policy and one delimiter detector.

Text is UTF-8, unless a byte order mark (BOM) declares UTF-16.
"""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, zip_longest
from pathlib import Path

import webencodings

from stillhouse.data.codec.limits import MAX_LINE_LENGTH
from stillhouse.data.codec.streams import READ_CHUNK_BYTES, open_decompressed
from stillhouse.utils.errors import StillhouseError

# In order of precedence: decimal commas can be as regular as the semicolons between them.
_DELIMITERS = "\t;,|"
_DELIMITER_SAMPLE_LINES = 50
_QUOTED_TEXT_PATTERN = re.compile(r'"[^"]*"')
_ZERO_WIDTH_CHARACTERS = "\u200b\u2060\ufeff"
_DOS_END_OF_FILE = "\x1a"


def iter_lines(path: Path) -> Iterator[str]:
    """Yield the lines of a text file, which may be compressed, without their line endings.

    Raises:
        StillhouseError: If the encoding is invalid or a line exceeds `MAX_LINE_LENGTH`.
    """
    line_count = 0
    partial_line = ""
    for text in _iter_decoded_chunks(path):
        lines = (partial_line + text).split("\n")
        if len(lines[0]) >= MAX_LINE_LENGTH:
            raise StillhouseError(
                f"{path}, line {line_count + 1} exceeds the limit of {MAX_LINE_LENGTH:,} "
                "characters. Store images this large as separate files.",
                reason="size_limit_exceeded",
            )
        partial_line = lines.pop()
        line_count += len(lines)
        yield from lines
    last_line = partial_line.rstrip(_DOS_END_OF_FILE)
    if last_line:
        yield last_line


def read_text(path: Path) -> str:
    """Return the content of a text file, which may be compressed, with LF line endings."""
    return "".join(_iter_decoded_chunks(path)).rstrip(_DOS_END_OF_FILE)


def decode_preview(content: bytes) -> str:
    """Decode the start of any file for format detection, replacing invalid bytes.

    NUL characters are dropped, so that names inside binary files can be searched for.
    """
    text, _ = webencodings.decode(content, "utf-8", errors="replace")
    return text.replace("\0", "")


def _iter_decoded_chunks(path: Path) -> Iterator[str]:
    newline_decoder = io.IncrementalNewlineDecoder(None, translate=True)
    with open_decompressed(path) as stream:
        byte_chunks = iter(partial(stream.read, READ_CHUNK_BYTES), b"")
        try:
            text_chunks, _ = webencodings.iter_decode(byte_chunks, "utf-8", errors="strict")
            for text in text_chunks:
                if "\0" in text:
                    raise _build_encoding_error(path, "it contains NUL characters")
                yield newline_decoder.decode(text)
        except UnicodeDecodeError as error:
            context = error.object[max(0, error.start - 20) : error.end]
            raise _build_encoding_error(path, f"invalid bytes at the end of {context!r}") from error
    yield newline_decoder.decode("", final=True)


def _build_encoding_error(path: Path, cause: str) -> StillhouseError:
    return StillhouseError(
        f"{path} is not UTF-8 text ({cause}). Save it as UTF-8; in Excel, choose CSV UTF-8.",
        reason="invalid_encoding",
    )


def detect_delimiter(lines: list[str]) -> str | None:
    """Return the delimiter that splits the most of the first lines into equally many cells.

    Returns None if no delimiter occurs, outside quotes, in at least half of those lines.
    """
    sample = [_QUOTED_TEXT_PATTERN.sub("", line) for line in lines[:_DELIMITER_SAMPLE_LINES]]
    regular_line_counts = {}
    for delimiter in _DELIMITERS:
        frequencies = Counter(line.count(delimiter) for line in sample if delimiter in line)
        if frequencies and 2 * frequencies.total() >= len(sample):
            regular_line_counts[delimiter] = max(frequencies.values())
    return max(regular_line_counts, key=regular_line_counts.__getitem__, default=None)


def strip_cell(cell: str) -> str:
    """Remove whitespace of any kind, including zero-width characters, from both ends."""
    stripped = cell.strip()
    while stripped != (shorter := stripped.strip(_ZERO_WIDTH_CHARACTERS)):
        stripped = shorter.strip()
    return stripped


def split_line(line: str, delimiter: str) -> list[str]:
    """Return the stripped cells of one line."""
    return next(_iter_rows([line], delimiter))


def parse_rows(lines: Iterable[str], delimiter: str) -> list[list[str]]:
    """Return the stripped cells of each row that is not blank. A quoted cell may span lines.

    Raises:
        ValueError: If a quote is never closed.
    """
    # The extra blank line gives an empty row, unless an open quote has consumed it.
    *rows, last_row = _iter_rows(chain(lines, [""]), delimiter)
    if last_row:
        raise ValueError(f"the quote before {last_row[-1][:40]!r} is never closed")
    return [row for row in rows if any(row)]


def _iter_rows(lines: Iterable[str], delimiter: str) -> Iterator[list[str]]:
    # One cell may hold a whole image, which exceeds the csv module's default limit.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_LENGTH))
    terminated_lines = (f"{line}\n" for line in lines)
    for row in csv.reader(terminated_lines, delimiter=delimiter, skipinitialspace=True):
        yield [strip_cell(cell) for cell in row]


def read_rows(path: Path) -> list[list[str]]:
    """Return the stripped cells of each row of a delimited text file, without blank rows."""
    lines = list(iter_lines(path))
    delimiter = detect_delimiter([line for line in lines if line]) or ","
    try:
        return parse_rows(lines, delimiter)
    except (ValueError, csv.Error) as error:
        raise StillhouseError(
            f"{path} is not a valid table: {error}. Correct it.", reason="corrupt_file"
        ) from error


def read_records(path: Path) -> list[dict[str, str]]:
    """Return the rows of a delimited text file, each keyed by the cells of the first row."""
    header, *rows = read_rows(path) or [[]]
    return [dict(zip_longest(header, row[: len(header)], fillvalue="")) for row in rows]
