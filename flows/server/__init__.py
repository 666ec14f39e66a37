"""The Prefect server of a workspace: lifecycle, deployments, flow runs and artifacts."""
