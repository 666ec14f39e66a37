"""Contract tests for the private APIs that flows/dvc/patches.py relies on.

Patches are global, so each test runs its code in a process of its own. Where a patch works around a
fault, the test also shows the fault: once that part fails, the patch can be deleted.
"""

import itertools
import textwrap

import pytest

PRELUDE = """
import os
from pathlib import Path
from dvc.repo import Repo, lock_repo
from stillhouse.flows.dvc import patches

def hash_dependency(path):
    with Repo() as repo:
        stage = repo.stage.create(name="probe", cmd="true", deps=[path], validate=False)
        return stage.deps[0].get_hash().value
"""


def run_python(workspace, code, **options):
    return workspace.call("python", "-c", PRELUDE + textwrap.dedent(code), **options)


@pytest.fixture
def workspace(serverless_workspace):
    return serverless_workspace


def test_blocking_repo_waits_for_the_dvc_lock(workspace):
    code = """
        import subprocess, sys, time
        holder = subprocess.Popen(
            [sys.executable, "-c", "import time; from dvc.repo import *\\n"
             "with lock_repo(Repo()): print(flush=True); time.sleep(5)"],
            stdout=subprocess.PIPE,
        )
        holder.stdout.readline()
        with lock_repo(patches.create_blocking_repo()):  # by default DVC gives up after 3 s
            print("acquired")
    """

    assert "acquired" in run_python(workspace, code)


@pytest.mark.parametrize("name", ["dangling.png", ".dvcignore"])
def test_unhashable_file_fails_dvc_unless_skipped(workspace, name):
    code = f"""
        clean_hash = hash_dependency("inbox")
        path = Path("inbox", {name!r})
        path.write_text("") if path.name == ".dvcignore" else path.symlink_to("nowhere")
        try:
            hash_dependency("inbox")
        except Exception:
            print("fails unpatched")
        patches.skip_unhashable_files()
        assert hash_dependency("inbox") == clean_hash
    """

    assert "fails unpatched" in run_python(workspace, code)


def test_signed_redirect_changes_the_hash_unless_ignored(workspace, http_server):
    signatures = itertools.count()

    def redirect(handler):
        location = f"/store?signature={next(signatures)}"
        headers = {"Last-Modified": "Mon, 04 Jan 2027 10:00:00 GMT"}
        http_server.responses[location] = [lambda target: target.send_body(b"data", headers)]
        handler.send_response(302)
        handler.send_header("Location", location)
        handler.send_header("Content-Length", "0")
        handler.end_headers()

    http_server.responses["/x.zip"] = [redirect]
    code = f"""
        url = "{http_server.url}/x.zip"
        print("unpatched", hash_dependency(url) == hash_dependency(url))
        patches.ignore_redirect_targets()
        print("patched", hash_dependency(url) == hash_dependency(url))
    """

    assert run_python(workspace, code).split() == ["unpatched", "False", "patched", "True"]


def test_intercepted_command_has_its_directory_environment_and_exit_status(workspace):
    workspace.replace_text("dvc.yaml", "cat out/left out/right note > out/last", "exit 7")
    code = """
        def runner(command, directory, environment, run_in_shell):
            status = run_in_shell()
            print("seen", command, directory == os.getcwd(), environment["DVC_STAGE"], status)
            return status

        patches.intercept_commands(runner)
        Repo().reproduce("last", single_item=True)
    """

    output = run_python(workspace, code, should_fail=True)

    assert "seen exit 7 True last 7" in output


def test_run_cache_hit_is_not_intercepted(workspace):
    (workspace / "dvc.lock").unlink()
    code = """
        patches.intercept_commands(lambda *arguments: 1)
        print("restored", len(Repo().reproduce("last")))
    """

    assert "restored 4" in run_python(workspace, code)


def test_verification_sees_changed_deps_before_anything_is_recorded(workspace):
    workspace.replace_text("dvc.yaml", "> out/last", "> out/last && echo edit >> note")
    run_cache_before = sorted((workspace / ".dvc/cache/runs").rglob("*"))
    code = """
        def verify(changed_deps):
            raise SystemExit(f"changed {[dep.def_path for dep in changed_deps]}")

        with lock_repo(repo := Repo()):
            (stage,) = repo.stage.collect("last")
            patches.verify_before_save(stage, verify)
            stage.reproduce()
    """

    output = run_python(workspace, code, should_fail=True)

    assert "changed ['note']" in output
    assert sorted((workspace / ".dvc/cache/runs").rglob("*")) == run_cache_before
