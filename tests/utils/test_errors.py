import pickle

from stillhouse.utils.errors import StillhouseError, TransientError


def test_credentials_are_removed_from_the_message():
    error = StillhouseError("Cannot read https://me:secret@example.org/x?token=secret now.")

    assert str(error) == "Cannot read https://example.org/x now."


def test_with_message_keeps_the_class_and_reason():
    error = TransientError("old", reason="network_timeout").with_message("new")

    assert type(error) is TransientError
    assert error.reason == "network_timeout"
    assert str(error) == "new"


def test_reason_survives_pickling():
    error = pickle.loads(pickle.dumps(TransientError("message", reason="network_timeout")))

    assert type(error) is TransientError
    assert error.reason == "network_timeout"
    assert str(error) == "message"
