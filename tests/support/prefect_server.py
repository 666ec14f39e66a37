"""A running `stillhouse serve`, and its REST API."""

import os
import re
import signal

import httpx
from support.workspaces import wait_until

FINAL_STATE_TYPES = ("COMPLETED", "FAILED", "CANCELLED", "CRASHED")


class Server:
    def __init__(self, workspace, *args):
        self.workspace = workspace
        self.process = workspace.start("stillhouse", "serve", "--port", 0, *args)
        wait_until(
            lambda: "Ctrl-C" in self.process.read_output() or self.process.poll() is not None
        )
        url_match = re.search(r"http://127\.0\.0\.1:\d+", self.process.read_output())
        assert url_match, self.process.read_output()
        self.url = url_match[0]
        self.password = (workspace / ".stillhouse/password").read_text().strip()
        self.env = {"PREFECT_API_URL": f"{self.url}/api", "PREFECT_API_AUTH_STRING": self.password}
        self.api = httpx.Client(
            base_url=f"{self.url}/api",
            auth=tuple(self.password.split(":")),
            trust_env=False,
            timeout=60,
        )
        token = self.api.get("/csrf-token", params={"client": "test"}).json()["token"]
        self.api.headers.update({"Prefect-Csrf-Token": token, "Prefect-Csrf-Client": "test"})
        wait_until(lambda: len(self.post("/deployments/filter")) >= 3)

    def post(self, path, **body):
        return self.api.post(path, json=body).raise_for_status().json()

    def get(self, path):
        return self.api.get(path).raise_for_status().json()

    def get_deployment_id(self, flow="pipeline", name=None):
        return self.get(f"/deployments/name/{flow}/{name or self.workspace.root.name}")["id"]

    def trigger_run(self, flow="pipeline", name=None, run_name=None, **parameters):
        """Start a run of the deployment `name`, and return its ID."""
        path = f"/deployments/{self.get_deployment_id(flow, name)}/create_flow_run"
        naming = {"name": run_name} if run_name else {}
        return self.post(path, parameters=parameters, **naming)["id"]

    def retry_run(self, run_id):
        """Do what the UI's Retry button does."""
        state = {"type": "SCHEDULED", "name": "AwaitingRetry"}
        self.post(f"/flow_runs/{run_id}/set_state", state=state, force=True)

    def cancel_run(self, run_id):
        self.post(f"/flow_runs/{run_id}/set_state", state={"type": "CANCELLING"})

    def get_flow_run(self, run_id):
        return self.get(f"/flow_runs/{run_id}")

    def list_flow_runs(self):
        """Return the runs that have started, oldest first."""
        runs = self.post("/flow_runs/filter", sort="EXPECTED_START_TIME_ASC")
        return [run for run in runs if run["state_type"] != "SCHEDULED"]

    def wait_until_final(self, run_id):
        """Return the run's final state."""

        def get_final_state():
            state = self.get_flow_run(run_id)["state"]
            return state if state["type"] in FINAL_STATE_TYPES else None

        return wait_until(get_final_state)

    def list_by_flow_run(self, resource, run_id):
        return self.post(f"/{resource}/filter", flow_runs={"id": {"any_": [run_id]}})

    def get_task_runs(self, run_id):
        """Return task runs by stage. Prefect suffixes the name of one that has not started."""
        return {
            re.sub(r"-[0-9a-f]{3}$", "", task["name"])
            if task["state_type"] == "PENDING" or not task["start_time"]
            else task["name"]: task
            for task in self.list_by_flow_run("task_runs", run_id)
        }

    def get_task_states(self, run_id):
        return {stage: task["state_name"] for stage, task in self.get_task_runs(run_id).items()}

    def read_log(self, run_id):
        records = self.post("/logs/filter", logs={"flow_run_id": {"any_": [run_id]}})
        return "\n".join(record["message"] for record in records)

    def stop(self):
        """Send SIGINT to the whole process group, as Ctrl-C does."""
        self.api.close()
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGINT)
        return self.process.wait(30)
