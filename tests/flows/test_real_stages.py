"""The real stages in a copy of the checkout, through real Prefect and real DVC."""

import csv
import json
import shutil

import pytest
from support.tiny import hash_outputs, write_bar_images
from support.workspaces import Workspace, parse_executed_stages, parse_stage_statuses, wait_until


@pytest.fixture
def checkout(trained_workspace, tmp_path):
    """A copy of the trained checkout. The source's files keep their modification times."""
    root = shutil.copytree(trained_workspace.root, tmp_path / "copy")
    workspace = Workspace(root, trained_workspace.env)
    yield workspace
    workspace.close()


def read_model_names(workspace):
    with (workspace / "reports/results.csv").open() as file:
        return {row["model"] for row in csv.DictReader(file)}


def read_released_model(workspace):
    return (workspace / "release/model.onnx").read_bytes()


def is_all_cached(output):
    return set(parse_stage_statuses(output).values()) == {"cached"}


def test_first_run_executes_every_stage_and_releases(trained_workspace):
    executed_stages = parse_executed_stages(trained_workspace.first_output)

    assert {"fetch", "convert@npz", "student@tiny-mlp", "report"} < executed_stages
    assert (trained_workspace / "release/model.onnx").exists()


def test_dvc_has_nothing_to_do_after_a_run(trained_workspace):
    output = trained_workspace.dvc("repro")

    assert "Running stage" not in output
    assert trained_workspace.is_up_to_date()


def test_second_run_is_cached_and_prints_the_same_results(trained_workspace):
    first_output = trained_workspace.first_output

    second_output = trained_workspace.run()

    executed_stages = parse_executed_stages(first_output)
    assert parse_stage_statuses(second_output) == dict.fromkeys(executed_stages, "cached")
    for output in (first_output, second_output):
        assert "tiny-mlp" in output.partition("\nReleased: ")[2]
        assert "reports/release.html" in output
        assert "DeprecationWarning" not in output
    assert first_output.partition("Accuracy: ")[2].partition("\n")[0] in second_output
    assert len((trained_workspace / "release/history.csv").read_text().splitlines()) == 2


def test_dvc_repro_writes_the_same_bytes_and_no_flow_rewrites_them(trained_workspace, checkout):
    for directory in ("data", "models", "reports", "release", ".dvc/cache"):
        shutil.rmtree(checkout / directory)
    (checkout / "release.dvc").unlink()
    checkout.dvc("repro")
    dvc_hashes = hash_outputs(checkout.root)

    output = checkout.run()

    assert is_all_cached(output)
    assert hash_outputs(checkout.root) == hash_outputs(trained_workspace.root)
    assert dvc_hashes.items() < hash_outputs(checkout.root).items()


def test_student_change_shows_in_dvc_diffs_and_reverts_from_the_cache(checkout):
    results = (checkout / "reports/results.csv").read_bytes()

    output = checkout.run("--set", "students.tiny-mlp.learning_rate=1e-9")

    assert parse_executed_stages(output) == {"student@tiny-mlp", "export@tiny-mlp", "report"}
    assert "tiny-mlp" in checkout.dvc("metrics", "diff")
    assert "wide-mlp" not in checkout.dvc("params", "diff")
    plots = json.loads(checkout.dvc("plots", "diff", "--json"))
    assert not plots.get("errors")
    assert all(len(plot[0]["revisions"]) == 2 for plot in plots["data"].values())
    checkout.git("checkout", "params.yaml")
    assert is_all_cached(checkout.run())
    assert (checkout / "reports/results.csv").read_bytes() == results
    assert checkout.is_up_to_date()


def test_removed_student_leaves_the_report_and_a_clone_pulls_the_rest(checkout, tmp_path):
    checkout.git("rm", "-rq", "--cached", "images")
    checkout.dvc("add", "images")

    output = checkout.run("--set", "students.wide-mlp=null")

    assert "teacher" not in parse_executed_stages(output)
    assert read_model_names(checkout) == {"teacher", "tiny-mlp"}
    assert not list(checkout.root.glob("models/wide-mlp*"))

    checkout.dvc("remote", "add", "--default", "store", tmp_path / "remote")
    checkout.commit()
    checkout.dvc("push")
    checkout.git("clone", ".", tmp_path / "clone")
    clone = Workspace(tmp_path / "clone", checkout.env)
    clone.dvc("pull", "images.dvc", "report", "--with-deps")
    assert "dvc pull" in clone.call("stillhouse", "release", should_fail=True)
    clone.dvc("pull")
    assert clone.is_up_to_date()
    assert is_all_cached(clone.run())
    assert hash_outputs(clone.root) == hash_outputs(checkout.root)


def test_queued_experiment_runs_the_code_that_it_recorded(checkout):
    checkout.dvc("exp", "run", "--queue", "--name", "queued", "-S", "report.confidence=0.5")
    checkout.replace_text("tasks/report.py", "\ndef ", "\nraise SystemExit('live code')\ndef ")

    checkout.dvc("exp", "run", "--run-all")

    table = csv.DictReader(checkout.dvc("exp", "show", "--csv").splitlines())
    (row,) = [row for row in table if row["Experiment"] == "queued"]
    assert row["report.confidence"] == "0.5"
    assert all(value for name, value in row.items() if "tiny-mlp" in name)
    assert any("accuracy" in name for name in row)
    wait_until(lambda: not checkout.list_processes())  # DVC's queue worker


def test_stage_refuses_code_that_dvc_would_not_record(checkout):
    checkout.replace_text("dvc.yaml", "-m tasks.fetch", "-Pm stillhouse.tasks.fetch")

    output = checkout.dvc("repro", "fetch", should_fail=True)

    assert "but Python imported" in output


def test_code_edited_after_its_import_fails_the_stage(checkout):
    self_edit = "\nprint('#', file=open(__file__, 'a'), flush=True)\ndef "
    checkout.replace_text("tasks/fetch.py", "\ndef ", self_edit)

    output = checkout.dvc("repro", "fetch", should_fail=True)

    assert "tasks/fetch.py changed while" in output


def test_gate_fails_a_run_even_with_nothing_to_do(checkout, server):
    released_model = read_released_model(checkout)
    settings = [
        "--set=students.wide-mlp=null",
        "--set=students.tiny-mlp={widths: [1], epochs: 1, learning_rate: 1e-9}",
        "--set=report.min_accuracy=0.99",
    ]

    outputs = [checkout.run(*settings, should_fail=True), checkout.run(should_fail=True)]

    assert server.list_flow_runs()[-1]["state_name"] == "BelowGate"
    for output in outputs:
        assert "min_accuracy" in output.partition("Error: ")[2]
        assert "reports/release.html" in output
    assert read_released_model(checkout) == released_model

    checkout.call(
        "python", "-c", "from stillhouse.flows.pipeline import *; pipeline(return_state=1)"
    )
    repeated_run = server.list_flow_runs()[-1]
    assert repeated_run["state_name"] == "BelowGate"
    assert "min_accuracy" in server.read_log(repeated_run["id"])


def test_manual_release_is_pinned_tracked_and_follows_git(checkout, server):
    first_model = read_released_model(checkout)
    assert "teacher.onnx" in checkout.call("stillhouse", "release", "models/teacher.onnx")
    checkout.run()
    assert read_released_model(checkout) == (checkout / "models/teacher.onnx").read_bytes()
    assert checkout.is_up_to_date()
    checkout.git("commit", "-qam", "Nightly run")

    checkout.call("stillhouse", "release", "--rollback")

    assert read_released_model(checkout) == first_model
    released_name = json.loads((checkout / "release/release.json").read_text())["name"]
    results = server.get("/artifacts/results/latest")["data"].replace("\\", "")
    assert results.startswith(f"**Released:** {released_name}")
    assert server.get("/artifacts/history/latest")["data"].count("chosen") == 2

    checkout.git("checkout", "release.dvc")  # as a `git pull` would change it
    assert "teacher.onnx" in checkout.run()
    assert read_released_model(checkout) != first_model


def test_data_and_soft_labels_flows_run_their_stages_and_name_their_outputs(checkout, server):
    serve = checkout.start("stillhouse", "serve")
    name_filter = {"name": {"like_": "copy-"}}
    deployments = wait_until(
        lambda: server.post("/deployments/filter", deployments=name_filter)[2:]
    )
    expectations = {
        "data": (["convert@npz"], ["data/prepared: 3 classes", "data/bars.npz"]),
        "soft-labels": (
            ["teacher", "soft_labels", "soft_npz@3.0"],
            ["data/soft_labels.safetensors: 180 images", "data/bars_soft_3.0.npz"],
        ),
    }
    for flow, (stages, output_descriptions) in expectations.items():
        shutil.rmtree(checkout / "data/prepared")  # the run cache restores it

        run_id = server.trigger_run(flow, deployments[0]["name"])

        state = server.wait_until_final(run_id)
        assert state["name"] == "Completed"
        assert all(description in state["message"] for description in output_descriptions)
        assert server.get_task_states(run_id) == dict.fromkeys(
            ["fetch", "prepare", *stages], "Cached"
        )
    serve.terminate()
    assert serve.wait(30) == 0


def test_files_that_arrive_during_fetch_are_included_by_the_next_run(checkout):
    def count_prepared_images():
        return len(json.loads((checkout / "data/prepared/ids.json").read_text()))

    write_bar_images(checkout / "late", images_per_class=2, seed=1)
    add_files = "-m tasks.fetch && if [ -d late ]; then cp -r late/. images && rm -r late; fi"
    checkout.replace_text("dvc.yaml", "-m tasks.fetch", add_files)
    checkout.run("prepare")
    assert count_prepared_images() == 180

    output = checkout.run("prepare")

    assert parse_executed_stages(output) == {"fetch", "prepare"}
    assert count_prepared_images() == 186
    assert not parse_executed_stages(checkout.run("prepare"))
