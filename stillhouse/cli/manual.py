"""`stillhouse manual`: the pages of docs/, which a workspace does not contain."""

from typing import Annotated

from typer import Argument

from stillhouse.utils.errors import StillhouseError


def manual(
    page: Annotated[
        str | None, Argument(metavar="[PAGE]", help="A page's name, such as parameters.")
    ] = None,
) -> None:
    """Print a page of the manual, or list the pages."""
    from stillhouse.workspace.fingerprints import TEMPLATE_DIRECTORY

    page_files = sorted(TEMPLATE_DIRECTORY.glob("docs/*.md"))
    pages = {file.stem: file.read_text(encoding="utf-8") for file in page_files}
    if page is None:
        name_width = max(map(len, pages))
        for name, text in pages.items():
            title = text.splitlines()[0].removeprefix("# ")
            print(f"{name:{name_width}}  {title}")
    elif page in pages:
        print(pages[page])
    else:
        raise StillhouseError(
            f"The manual has no page {page!r}; expected one of: {', '.join(pages)}.",
            reason="unknown_page",
        )
