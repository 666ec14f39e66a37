"""The built wheel, and a workspace that uses it outside the checkout."""

import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path
from typing import NamedTuple

import pytest
from support.tiny import configure_tiny_pipeline
from support.workspaces import (
    REPOSITORY,
    Workspace,
    copy_checkout,
    parse_executed_stages,
    parse_stage_statuses,
)

USER_STAGE_YAML = """\
stages:
  row_count:
    cmd: wc reports/results.csv > row_count
    deps: [reports/results.csv]
    outs: [row_count]
"""


class Installation(NamedTuple):
    python: Path
    site_packages: Path


@pytest.fixture(scope="module")
def installation(tmp_path_factory):
    """A venv with the wheel. It shares the current venv's libraries, but not its Stillhouse."""
    directory = tmp_path_factory.mktemp("installed")
    checkout = copy_checkout(directory / "source")
    venv.create(directory / "env", symlinks=True)
    python = directory / "env/bin/python"
    pip = [sys.executable, "-m", "pip", "--quiet"]
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run([*pip, "wheel", *offline, "--wheel-dir", directory, checkout], check=True)
    (wheel,) = directory.glob("*.whl")
    subprocess.run([*pip, "--python", python, "install", *offline, wheel], check=True)

    (site_packages,) = directory.glob("env/lib/*/site-packages")
    (site_packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    dvc_script = directory / "env/bin/dvc"
    dvc_script.write_text('#!/bin/sh\nexec python -m dvc "$@"')
    dvc_script.chmod(0o755)
    return Installation(python, site_packages)


def test_wheel_installs_one_top_level_package(installation):
    package_names = [path.parent.name for path in installation.site_packages.glob("*/__init__.py")]

    assert package_names == ["stillhouse"]


@pytest.mark.parametrize(
    ("source_directory", "installed_directory"),
    [("stillhouse", "stillhouse"), ("flows", "stillhouse/flows"), ("tasks", "stillhouse/tasks")],
)
def test_wheel_contains_every_source_file(installation, source_directory, installed_directory):
    source_root = REPOSITORY / source_directory
    installed_root = installation.site_packages / installed_directory
    relative_paths = [
        file.relative_to(source_root)
        for file in source_root.rglob("*")
        if file.suffix in {".py", ".css", ".html", ".js", ".md"}
    ]

    missing = [path for path in relative_paths if not (installed_root / path).is_file()]

    assert missing == [], "add these to the packages or the package data in pyproject.toml"


def test_wheel_contains_the_manual(installation, tmp_path):
    shell = Workspace(tmp_path, python=installation.python)

    page = shell.call("stillhouse", "manual", "parameters")

    assert "`learning_rate`" in page


def test_installed_workspace_reruns_only_the_stage_whose_code_changed(
    installation, server, tmp_path
):
    env = {**server.env, "PREFECT_HOME": str(tmp_path / "prefect"), "GIT_CONFIG_GLOBAL": os.devnull}
    home = tmp_path / "home"
    home.mkdir()
    Workspace(home, env, installation.python).call("stillhouse", "init", "café crème")
    workspace = Workspace(home / "café crème", env, installation.python)
    configure_tiny_pipeline(workspace.root)
    workspace.replace_text("dvc.yaml", "stages:\n", USER_STAGE_YAML)

    first_output = workspace.run("--set", "students.wide-mlp=null")
    repro_output = workspace.dvc("repro")

    assert {"teacher", "report", "row_count"} < parse_executed_stages(first_output)
    assert "Running stage" not in repro_output

    with (installation.site_packages / "stillhouse/tasks/soft_npz.py").open("a") as stage_module:
        stage_module.write("# A newer version.\n")
    stale_repro_output = workspace.dvc("repro", "-sf", "soft_npz@3.0", should_fail=True)
    second_output = workspace.run()

    assert "Run `stillhouse run`" in stale_repro_output
    assert parse_executed_stages(second_output) == {"soft_npz@3.0"}
    assert parse_stage_statuses(second_output)["row_count"] == "cached"
    assert workspace.is_up_to_date()
