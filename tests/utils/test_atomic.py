import pytest

from stillhouse.utils.atomic import replace_entries

NAMES = ("shards", "optional.npy", "index.json")


def read_files(directory):
    files = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_text() for path in files}


@pytest.fixture
def directory(tmp_path):
    (tmp_path / "shards").mkdir()
    for name in ("shards/0.npy", "optional.npy", "index.json", "notes.txt"):
        (tmp_path / name).write_text("old")
    return tmp_path


def test_only_the_named_entries_are_replaced(directory):
    with replace_entries(directory, NAMES) as temp_directory:
        (temp_directory / "shards").mkdir()
        (temp_directory / "shards/1.npy").write_text("new")
        (temp_directory / "index.json").write_text("new")

    assert read_files(directory) == {"shards/1.npy": "new", "index.json": "new", "notes.txt": "old"}


def test_unlisted_entry_is_an_error_and_changes_nothing(directory):
    original_files = read_files(directory)

    with pytest.raises(ValueError, match="extra"), replace_entries(directory, NAMES) as temp_path:
        (temp_path / "extra").touch()

    assert read_files(directory) == original_files
