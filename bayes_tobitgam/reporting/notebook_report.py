"""The destination of a report: a file, or an object that a notebook displays."""

import os
from collections.abc import Callable
from html import escape
from pathlib import Path

from ..exceptions import TobitGAMError
from ..utils.files import replace_file_atomically


class Report:
    """The result of `report` with no path, which a notebook displays.

    Attributes
    ----------
    html : str
        The self-contained page.
    """

    def __init__(self, html: str) -> None:
        self.html = html

    def __repr__(self) -> str:
        """Return how to view the report outside a notebook."""
        return "<Report: a notebook displays it. To write a file, call report('report.html').>"

    def _repr_html_(self) -> str:
        """Return the page in a frame, which isolates its styles from the notebook's."""
        style = "width: 100%; height: 45rem; resize: vertical; border: 1px solid #d8dde4"
        source = escape(self.html)
        return f'<iframe title="Report" sandbox style="{style}" srcdoc="{source}"></iframe>'


def write_report(path: str | os.PathLike[str] | None, render: Callable[[], str]) -> Path | Report:
    """Write the HTML that `render` returns to `path`; without a path, return it as a `Report`."""
    if path is None:
        return Report(render())
    if Path(path).suffix.lower() in (".pdf", ".docx"):
        raise TobitGAMError(
            "The report is HTML. Use the suffix .html, and print it from a browser."
        )
    # The file is opened first, so that an unwritable path fails before the computation.
    with replace_file_atomically(path) as temporary_path:
        temporary_path.write_text(render(), "utf-8")
    return Path(path)
