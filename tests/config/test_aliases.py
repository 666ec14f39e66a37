"""The limit on YAML aliases, in every reader of params.yaml."""

import sys

import pytest
from support.resource_limits import run_python_with_limits

from stillhouse.config.aliases import check_alias_expansion
from stillhouse.config.loading import load_config
from stillhouse.utils.errors import StillhouseError
from stillhouse.workspace.creation import create_workspace

READERS_SCRIPT = """
from stillhouse.config import editing, loading
from stillhouse.flows.dvc.repo import open_repo
from stillhouse.utils.errors import StillhouseError
from stillhouse.utils.paths import PARAMS_FILE
from stillhouse.utils.transaction import FileTransaction
from stillhouse.workspace import fingerprints

for read_params in (
    loading.load_config,
    lambda: editing.apply_overrides(["teacher.epochs=1"], FileTransaction()),
    lambda: editing.parse_override("mine={" + PARAMS_FILE.read_text().partition("mine: {")[2]),
    lambda: fingerprints.load_yaml(PARAMS_FILE),
    lambda: open_repo().index.stages,
):
    try:
        read_params()
    except StillhouseError as error:
        print(error.reason)
"""


def build_nested_aliases(template, fan_out, level_count, leaf="{x: 1}"):
    """Return a section in which each level refers `fan_out` times to the previous one."""
    entries = [f"a0: &a0 {leaf}"]
    for level in range(1, level_count):
        aliases = ", ".join([f"*a{level - 1}"] * fan_out)
        entries.append(f"a{level}: &a{level} {template % aliases}")
    return f"mine: {{{', '.join(entries)}}}\n"


def create_workspace_with_section(root, section):
    create_workspace(root)
    with (root / "params.yaml").open("a") as params_file:
        params_file.write(section)


@pytest.mark.parametrize(
    "text",
    [
        build_nested_aliases("[%s]", 9, 12),
        build_nested_aliases("{<<: [%s]}", 9, 12),
        build_nested_aliases("[%s]", 1, 40),
        build_nested_aliases("[%s]", 9, 4, leaf="x" * 100_000),
        "mine: &a [*a]",
    ],
    ids=["lists", "merge_keys", "depth", "long_strings", "recursion"],
)
def test_excessive_aliases_are_refused(text):
    with pytest.raises(StillhouseError) as caught:
        check_alias_expansion(text, "params.yaml")

    assert caught.value.reason == "config_too_large"


def test_ordinary_aliases_are_accepted(tmp_path):
    create_workspace_with_section(tmp_path, build_nested_aliases("[%s]", 5, 4))

    assert load_config(tmp_path / "params.yaml").students


@pytest.mark.skipif(sys.platform != "linux", reason="the peak memory is read from /proc")
def test_every_reader_refuses_nested_aliases_within_limits(tmp_path):
    create_workspace_with_section(tmp_path, build_nested_aliases("{<<: [%s]}", 9, 12))

    result = run_python_with_limits(READERS_SCRIPT, cwd=tmp_path, cpu_seconds=20)

    assert result.output.split() == ["config_too_large"] * 5
    assert result.peak_megabytes < 250
