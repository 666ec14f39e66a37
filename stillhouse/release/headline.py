"""The release headline: the lines that summarize a decision in the console, the report and the UI.

An idle run shows it, so this module must stay quick to import.
"""

from dataclasses import replace

from stillhouse.release.registry import Headline, ReleaseRecord
from stillhouse.report.formatting import escape_markdown

NO_CHANGE = "none; the released model is the same."
# The lines are sorted by label, in this order.
_LABELS = (
    "Released",
    "Accuracy",
    "Weakest",
    "Range",
    "Floor",
    "Change",
    "Reason",
    "Skipped",
    "Warning",
)


def update_headline(headline: Headline, lines: dict[str, str | None]) -> Headline:
    """Add or replace `lines` by label. A text of None removes the line."""
    texts = {**dict(headline), **lines}
    return tuple((label, text) for label in _LABELS if (text := texts.get(label)))


def clear_change(record: ReleaseRecord) -> ReleaseRecord:
    """Return `record` as a later run reports it, which must not repeat the decision's change."""
    if "Change" not in dict(record.headline):
        return record
    return replace(record, headline=update_headline(record.headline, {"Change": NO_CHANGE}))


def format_text(headline: Headline) -> str:
    return "\n".join(f"{label + ':':10}{text}" for label, text in headline)


def format_markdown(headline: Headline) -> str:
    return "\n\n".join(f"**{label}:** {escape_markdown(text)}" for label, text in headline)
