"""`stillhouse sweep`."""

from typing import Annotated

from typer import Option

from stillhouse.cli.context import enter_workspace


def sweep(
    ray: Annotated[
        str | None, Option(metavar="ADDRESS", help="Run the trials on this Ray cluster.")
    ] = None,
    device: Annotated[str, Option(envvar="STILLHOUSE_DEVICE", help="auto, cpu or cuda.")] = "auto",
    jobs: Annotated[int | None, Option(min=1, help="The most local workers.")] = None,
) -> None:
    """Try every combination in params.yaml's sweep section, and rank them on validation data."""
    from stillhouse.config.loading import load_config
    from stillhouse.flows.execution.gpus import validate_device
    from stillhouse.flows.server import lifecycle
    from stillhouse.flows.terminal import run_pipeline
    from stillhouse.sweep.grid import expand_grid

    with enter_workspace():
        validate_device(device)
        expand_grid(load_config())  # an invalid grid is reported before any stage runs
        with lifecycle.open_session():
            from stillhouse.flows.sweep import sweep as sweep_flow

            run_pipeline(["soft_labels"], [], jobs, device)
            print(sweep_flow(ray, device, jobs))
