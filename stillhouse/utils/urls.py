"""Removal of credentials from URLs. The user, the password and the query count as credentials.

Passwords are often pasted without percent-encoding, so all text before the last `@` is treated as
credentials, even where RFC 3986 would read it as a host and a path.
"""

import re

_REDACTED = "***"

_HOST = r"(?:\[[0-9A-Fa-f:.]+\]|[\w.-]+)(?::\d*)?"
# Any character before the next URL in the same line.
_SAME_URL = r"(?:(?![\s'\",]\w+://).)"
_URL_IN_TEXT_PATTERN = re.compile(
    rf"""
    (?P<separator>://|(?<=http):/|(?<=https):/)  # pathlib collapses the two slashes
    (?P<remainder>
        (?:
            # Credentials may contain spaces only if the text has other evidence of them, because
            # a later word, such as the stage name student@tiny, may also contain an @.
            {_SAME_URL}*@(?={_HOST}[/?])
            | [^\s/:\[]*:(?!\d*[.,:;)'"]*(?:[\s/?\#]|$)){_SAME_URL}*@  # a colon, but no port
            | (?:(?=\S){_SAME_URL})*@
        )?
        (?:(?=[^\s'"]){_SAME_URL})*
    )
    """,
    re.IGNORECASE | re.VERBOSE,
)
_UNAMBIGUOUS_URL_PATTERN = re.compile(rf"\w+://(?:[^/?#]*@)?{_HOST}(?:[/?#][^@]*)?")


def is_url(source: str) -> bool:
    return source.lower().startswith(("http://", "https://"))


def find_url_error(source: str) -> str | None:
    """Return the cause and remedy if `source` is a URL whose host is ambiguous or invalid.

    Such a URL must not be requested: `http://me:12/34@host` would send `/34@host` to `me:12`.
    The result quotes no part of it.
    """
    if not is_url(source):
        return None
    if source.isprintable() and _UNAMBIGUOUS_URL_PATTERN.fullmatch(source):
        return None
    return (
        "the URL has an ambiguous or invalid host. In a user name or password, write / as %2F, "
        "? as %3F and # as %23; in the path or query, write @ as %40. Put the URL in quotes"
    )


def strip_credentials(text: str) -> str:
    """Return `text`, which ends with one URL, without that URL's user, password and query."""
    prefix, separator, remainder = text.partition("://")
    return prefix + separator + _strip_remainder(remainder)


def has_credentials(source: str) -> bool:
    """Return whether `source` is a URL with a user, a password or a query."""
    return is_url(source) and strip_credentials(source) != source


def redact_urls(text: str) -> str:
    """Return `text` with the credentials removed from every URL in it, whatever the scheme.

    The end of a URL in prose has to be inferred. Prefer `strip_credentials` where it is known.
    """
    return _URL_IN_TEXT_PATTERN.sub(
        lambda match: match["separator"] + _strip_remainder(match["remainder"]), text
    )


def _strip_remainder(remainder: str) -> str:
    """Return the host and path in the part of a URL that follows the scheme."""
    credentials, _, location = remainder.rpartition("@")
    if "?" in credentials:  # `location` is either the host and path, or the end of a query
        return _REDACTED
    return location.partition("?")[0]
