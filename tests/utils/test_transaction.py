from stillhouse.utils.transaction import FileTransaction


def test_uncommitted_writes_are_rolled_back(tmp_path):
    (tmp_path / "existing").write_text("original")

    with FileTransaction() as transaction:
        transaction.write(tmp_path / "existing", "first edit")
        transaction.write(tmp_path / "existing", "second edit")
        transaction.write(tmp_path / "new", "content")

    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"existing": "original"}


def test_commit_keeps_writes_and_logs_messages(tmp_path):
    messages = []

    with FileTransaction() as transaction:
        transaction.write(tmp_path / "new", "content")
        transaction.add_message("Added new.")
        transaction.commit(messages.append)

    assert (tmp_path / "new").read_text() == "content"
    assert messages == ["Added new."]
