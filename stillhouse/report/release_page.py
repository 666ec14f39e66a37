"""reports/release.html: the page about the released file, written after each release decision."""

import re
from collections.abc import Sequence

from markupsafe import Markup

from stillhouse.evaluation.holdout_outputs import HoldoutOutputs
from stillhouse.report.model_sections import build_model_sections, write_errors_picture
from stillhouse.report.template import write_page
from stillhouse.utils import paths

_RUN_SECTION_PATTERN = re.compile(r"<!-- run -->(.*?)<!-- /run -->", re.DOTALL)


def write_release_page(
    headline: Sequence[tuple[str, str]], outputs: HoldoutOutputs | None, title: str
) -> None:
    """Write the page, and the picture of the released file's worst errors.

    Args:
        headline: The (label, text) lines of the release decision.
        outputs: The released file's outputs; None if no model is released.
        title: The dataset's name.
    """
    model = build_model_sections(outputs) if outputs else None
    if model and model.worst_errors:
        write_errors_picture(model.worst_errors, paths.RELEASE_ERRORS_PICTURE)
    else:
        paths.RELEASE_ERRORS_PICTURE.unlink(missing_ok=True)
    write_page(
        paths.RELEASE_PAGE_FILE,
        page="release",
        title=title,
        model=model,
        headline=headline,
        run_html=_read_run_sections(),
    )


def _read_run_sections() -> Markup:
    """Return the sections of reports/report.html that are about the run and not about one file.

    They are copied, not recomputed, because a release can change while the stages' outputs are
    missing or older than params.yaml.
    """
    if not paths.REPORT_FILE.exists():
        return Markup()
    report_html = paths.REPORT_FILE.read_text("utf-8", errors="replace")
    return Markup("".join(_RUN_SECTION_PATTERN.findall(report_html)))
