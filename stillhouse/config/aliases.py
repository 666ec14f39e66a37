"""A limit on YAML aliases, with which a short file can expand to billions of values."""

from dataclasses import dataclass

from ruamel.yaml import YAML, YAMLError, events

from stillhouse.utils.errors import StillhouseError

# The totals that all aliases of a document may expand to.
MAX_ALIASED_VALUES = 100_000
MAX_ALIASED_CHARACTERS = 2**22
MAX_ALIASED_DEPTH = 32


@dataclass
class _NodeSize:
    """The size of a YAML node with its aliases expanded."""

    value_count: int = 1
    character_count: int = 0
    depth: int = 0

    def add_child(self, child: "_NodeSize") -> None:
        self.value_count += child.value_count
        self.character_count += child.character_count
        self.depth = max(self.depth, child.depth + 1)

    def exceeds_limits(self) -> bool:
        return (
            self.value_count > MAX_ALIASED_VALUES
            or self.character_count > MAX_ALIASED_CHARACTERS
            or self.depth > MAX_ALIASED_DEPTH
        )


def check_alias_expansion(text: str, origin: object) -> None:
    """Raise if the aliases in `text` are recursive or expand beyond the limits.

    Only parser events are counted, so nothing is expanded. Call this before constructing the
    document: merge keys (`<<`) expand during construction, and DVC expands every alias.

    Args:
        text: A YAML document. Syntax errors are left for the caller's parser to report.
        origin: The name of the file or option, for the message.
    """
    if "*" not in text or "&" not in text:
        return
    try:
        line_number = _find_excessive_alias(text)
    except YAMLError:
        return
    if line_number is not None:
        raise StillhouseError(
            f"{origin}, line {line_number}: with its YAML aliases expanded, the document is too "
            f"large or too deeply nested (the limits are {MAX_ALIASED_VALUES:,} values, "
            f"{MAX_ALIASED_CHARACTERS:,} characters and {MAX_ALIASED_DEPTH} levels). "
            "Use fewer aliases.",
            reason="config_too_large",
        )


def _find_excessive_alias(text: str) -> int | None:
    """Return the line number of the first alias that exceeds a limit, or None."""
    aliased_total = _NodeSize()
    open_collections = [_NodeSize()]
    sizes_by_anchor: dict[str | None, _NodeSize] = {}
    for event in YAML(typ="safe").parse(text):
        if isinstance(event, events.CollectionStartEvent):
            sizes_by_anchor[event.anchor] = _NodeSize()
            open_collections.append(sizes_by_anchor[event.anchor])
            continue
        if isinstance(event, events.CollectionEndEvent):
            size = open_collections.pop()
        elif isinstance(event, events.ScalarEvent):
            size = sizes_by_anchor[event.anchor] = _NodeSize(character_count=len(event.value))
        elif isinstance(event, events.AliasEvent):
            size = sizes_by_anchor.get(event.anchor, _NodeSize())
            aliased_total.add_child(size)
            is_recursive = any(size is collection for collection in open_collections)
            if is_recursive or aliased_total.exceeds_limits():
                return event.start_mark.line + 1
        else:
            continue
        open_collections[-1].add_child(size)
    return None
