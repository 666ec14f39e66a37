"""The reader for all delimited text."""

import pytest
from support.factories import write_file

from stillhouse import StillhouseError
from stillhouse.data.codec import text_tables

ROWS = [["file", "label"], ["é.png", "1,5"], ["b.png", "猫"]]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("delimiter", [";", "\t"])
def test_rows_do_not_depend_on_encoding_newline_or_delimiter(
    tmp_path, monkeypatch, encoding, newline, delimiter
):
    monkeypatch.setattr(text_tables, "READ_CHUNK_BYTES", 1)  # splits characters and CRLF
    text = "".join(delimiter.join(row) + newline for row in ROWS)
    path = write_file(tmp_path / "a.csv", text.encode(encoding))
    rows = text_tables.read_rows(path)
    assert rows == ROWS
    assert len(list(text_tables.iter_lines(path))) == len(ROWS)


def test_quoted_cell_may_contain_delimiters_and_newlines(tmp_path):
    path = write_file(tmp_path / "a.csv", 'name,note\na,"x;y;\nz"\nb\n')
    records = text_tables.read_records(path)
    assert records == [{"name": "a", "note": "x;y;\nz"}, {"name": "b", "note": ""}]


def test_unclosed_quote_is_refused(tmp_path):
    path = write_file(tmp_path / "a.csv", 'name,note\na,"x\nb,y\n')
    with pytest.raises(StillhouseError, match="never closed") as caught:
        text_tables.read_rows(path)
    assert caught.value.reason == "corrupt_file"


def test_overlong_line_is_refused_with_its_number(tmp_path, monkeypatch):
    monkeypatch.setattr(text_tables, "READ_CHUNK_BYTES", 8)
    monkeypatch.setattr(text_tables, "MAX_LINE_LENGTH", 20)
    path = write_file(tmp_path / "a.csv", "a\n" + "b" * 40)
    with pytest.raises(StillhouseError, match="line 2") as caught:
        text_tables.read_rows(path)
    assert caught.value.reason == "size_limit_exceeded"
