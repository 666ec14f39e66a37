"""`stillhouse release`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from stillhouse.cli.context import enter_workspace
from stillhouse.utils import paths
from stillhouse.utils.errors import StillhouseError


def release(
    model: Annotated[
        Path | None,
        Argument(
            metavar="[MODEL]",
            help="A .onnx file to release and pin, as in models/mobile-int8.onnx.",
        ),
    ] = None,
    rollback: Annotated[
        bool, Option("--rollback", help="Release and pin the previous model.")
    ] = False,
    lift: Annotated[
        bool, Option("--lift", help="Unpin the model, so that a run may replace it.")
    ] = False,
    accept_data: Annotated[
        bool,
        Option(
            "--accept-data",
            help="Accept the vanished classes or changed labels that blocked the last run.",
        ),
    ] = False,
) -> None:
    """Show the released model, or release a model and pin it so that later runs keep it."""
    action_count = [model is not None, rollback, lift, accept_data].count(True)
    if action_count > 1:
        raise StillhouseError(
            "MODEL, --rollback, --lift and --accept-data are mutually exclusive. Give at most one.",
            reason="invalid_argument",
        )
    if model and model.exists():
        model = model.absolute()  # before the working directory changes

    with enter_workspace():
        if action_count:
            _change_release(model, rollback, lift)
        else:
            _print_status()


def _print_status() -> None:
    from stillhouse.release.headline import format_text
    from stillhouse.release.status import load_status_headline

    print(format_text(load_status_headline()) or "No run has made a release decision yet.")
    if paths.RELEASE_PAGE_FILE.exists():
        print(f"Report:   {paths.RELEASE_PAGE_FILE.resolve()}")


def _change_release(model: Path | None, rollback: bool, lift: bool) -> None:
    """Pin `model` or the previous model, or unpin. With none of these, accept the data."""
    from stillhouse.config.loading import load_config
    from stillhouse.flows.dvc.release_tracking import track_release_directory
    from stillhouse.flows.execution.locks import lock_workspace
    from stillhouse.flows.server.artifacts import publish_manual_release
    from stillhouse.release import promotion

    with lock_workspace():
        with track_release_directory():
            config = load_config()
            if model:
                record = promotion.pin_model(_resolve_model_path(model), config)
            elif rollback:
                record = promotion.pin_model(_get_previous_model_path(), config)
            elif lift:
                record = promotion.unpin_model(config)
            else:
                record = promotion.accept_data_change(config)
        _print_status()
        publish_manual_release()
    if record.is_failure:
        raise StillhouseError(record.reason, reason=record.reason_code)


def _get_previous_model_path() -> Path:
    from stillhouse.release.registry import PREVIOUS_MODEL_FILE

    if not PREVIOUS_MODEL_FILE.exists():
        raise StillhouseError(
            f"There is no {PREVIOUS_MODEL_FILE}, because no released model has been replaced.",
            reason="no_previous_model",
        )
    return PREVIOUS_MODEL_FILE


def _resolve_model_path(model: Path) -> Path:
    """Look up a bare name such as `mobile-int8` in models/. Return any other path unchanged."""
    if model.is_absolute() and model.exists():
        return model
    candidate = paths.MODELS_DIRECTORY / f"{str(model).removesuffix('.onnx')}.onnx"
    return candidate if candidate.exists() else model
