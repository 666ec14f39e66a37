"""The commands that create, run, serve and upgrade a workspace."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from stillhouse.cli.context import enter_workspace
from stillhouse.cli.options import ColumnOption, DepthOption, PatternOption, TableOption
from stillhouse.utils.errors import StillhouseError


def run(
    stages: Annotated[
        list[str] | None,
        Argument(metavar="[STAGE]...", help="Only these stages and what they need."),
    ] = None,
    settings: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="Edit params.yaml first. May be repeated."),
    ] = None,
    jobs: Annotated[int | None, Option(min=1, help="The most stages to run at once.")] = None,
    device: Annotated[
        str, Option(envvar="STILLHOUSE_DEVICE", help="auto, cpu, cuda, cuda:N or mps.")
    ] = "auto",
) -> None:
    """Run the stages that are out of date, and show the results."""
    from stillhouse.flows.execution.gpus import validate_device
    from stillhouse.flows.execution.locks import lock_workspace
    from stillhouse.flows.output_summary import describe_outputs
    from stillhouse.flows.terminal import run_pipeline
    from stillhouse.release.registry import format_current_time

    validate_device(device)
    with enter_workspace(), lock_workspace():
        start_time = format_current_time()
        plan = run_pipeline(stages or [], settings or [], jobs, device)
        if plan.includes_release:
            _print_results(start_time)
        else:
            print(f"\n{describe_outputs(plan)}")


def _print_results(start_time: str) -> None:
    """Print the release summary and the results table. Raise if the release was refused."""
    from stillhouse.release.headline import format_text
    from stillhouse.release.status import load_run_record
    from stillhouse.report.summary import format_terminal_summary

    record = load_run_record(start_time)
    is_refused = record.is_failure
    # The reason for a refusal is printed last, as the error.
    headline = tuple(line for line in record.headline if not (is_refused and line[0] == "Reason"))
    print(f"\n{format_text(headline)}")
    print(format_terminal_summary())
    if is_refused:
        raise StillhouseError(record.reason, reason=record.reason_code)


def serve(
    cron: Annotated[
        str | None, Option(metavar="EXPR", help="Run at these local times, as in '0 2 * * *'.")
    ] = None,
    every: Annotated[
        str | None, Option(metavar="INTERVAL", help="Run this often, as in 30m, 6h or 1d.")
    ] = None,
    port: Annotated[
        int | None,
        Option(min=0, max=65535, help="4200 by default, or a free port if that one is in use."),
    ] = None,
) -> None:
    """Start the Prefect server, its UI and a schedule, until Ctrl-C."""
    from stillhouse.flows.server.deployments import serve_workspace

    with enter_workspace():
        serve_workspace(cron, every, port)


def init(
    directory: Annotated[Path, Argument(metavar="DIR", help="Where to create the workspace.")],
    source: Annotated[
        str | None, Option(metavar="PATH_OR_URL", help="Your images, instead of MNIST.")
    ] = None,
    preset: Annotated[
        str | None,
        Option(metavar="NAME", help="A preset, instead of the one that suits the images."),
    ] = None,
    table: TableOption = None,
    column: ColumnOption = None,
    pattern: PatternOption = None,
    depth: DepthOption = None,
) -> None:
    """Create a workspace: git, DVC, dvc.yaml and params.yaml."""
    from stillhouse.data.reader import build_read_options
    from stillhouse.workspace.creation import create_workspace

    read_options = build_read_options(table=table, column=column, pattern=pattern, depth=depth)
    for message in create_workspace(directory, source, preset, read_options):
        print(message)
    print(f"Made a workspace. Next:\n\n  cd {shlex.quote(str(directory))}\n  stillhouse run")


def upgrade(
    keep_edited: Annotated[
        bool, Option("--keep-edited", help="Leave the stages that you have edited as they are.")
    ] = False,
) -> None:
    """Update the workspace for this version without running it. `run` and `serve` also do this."""
    from stillhouse.data.manifest_paths import LEGACY_MANIFEST_DIRECTORY
    from stillhouse.flows.execution.locks import lock_workspace
    from stillhouse.utils.transaction import FileTransaction
    from stillhouse.workspace.upgrade import upgrade_workspace

    with enter_workspace(), lock_workspace(), FileTransaction() as transaction:
        upgrade_workspace(transaction, keep_edited)
        transaction.commit()
        if LEGACY_MANIFEST_DIRECTORY.exists():
            from stillhouse.flows.dvc.release_tracking import synchronize_release

            synchronize_release()
    print("The workspace is up to date.")


COMMANDS = (run, serve, init, upgrade)
