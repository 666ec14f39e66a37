import pytest

from stillhouse.flows.dvc.commands import can_fork, is_builtin_command


@pytest.fixture(autouse=True)
def installed_workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "command",
    [
        "python tasks.py",
        "python my_tasks.py --out data",
        "python -m tasks.fetch",
        "python -m stillhouse.tasks.mine",
        "invoke tasks.build",
    ],
)
def test_users_command_is_not_taken_for_a_builtin_stage(command):
    assert not is_builtin_command(command)
    assert not can_fork(command)


def test_builtin_stage_is_forked():
    assert can_fork("python -m stillhouse.tasks.student tiny-mlp")


def test_builtin_stage_in_a_command_chain_needs_a_shell():
    command = "python -m stillhouse.tasks.fetch && echo done"

    assert is_builtin_command(command)
    assert not can_fork(command)


def test_top_level_tasks_package_is_builtin_in_a_checkout(tmp_path):
    (tmp_path / "tasks/runtime").mkdir(parents=True)

    assert can_fork("python -m tasks.fetch")
