"""The compact HTML view that a notebook shows for an object."""

from collections.abc import Mapping, Sequence
from html import escape

import pandas as pd

MAX_VIEW_ROWS = 12
# No color is set but a translucent gray, so the view follows a light or a dark theme.
_FRAME_STYLE = (
    "display: inline-block; max-width: 100%; box-sizing: border-box; overflow-x: auto; "
    "padding: 0.6em 1em; border: 1px solid rgba(128, 128, 128, 0.5); border-radius: 6px"
)
_CELL_STYLE = "padding: 0.15em 0.6em; vertical-align: top; text-align: "


def render_html_view(
    title: str,
    facts: Mapping[str, str],
    tables: Sequence[pd.DataFrame] = (),
    footer: str = "",
) -> str:
    """Return HTML with a title, `facts` by name, `tables` side by side, and a footer.

    All text is escaped. A table is headed by its index's name, and cut to `MAX_VIEW_ROWS` rows.
    """
    fact_rows = "".join(
        f"<tr>{_render_cell('th', name)}{_render_cell('td', value)}</tr>"
        for name, value in facts.items()
    )
    table_fragments = "".join(_render_table(table) for table in tables if len(table))
    # The classes keep Jupyter from typesetting a $ in a column's name.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore" style="{_FRAME_STYLE}">'
        f'<strong>{escape(title)}</strong><table style="margin: 0.4em 0">{fact_rows}</table>'
        '<div style="display: flex; flex-wrap: wrap; gap: 0 1.5em; align-items: flex-start">'
        f'{table_fragments}</div><small style="opacity: 0.8">{escape(footer)}</small></div>'
    )


def _render_table(table: pd.DataFrame) -> str:
    """Return the HTML of the table's first rows, with a count of the others."""
    header = [_render_cell("th", table.index.name or "")]
    header += [_render_cell("th", name, "right") for name in table.columns]
    rows = ["".join(header)]
    for label, *values in table.head(MAX_VIEW_ROWS).itertuples():
        cells = [_render_cell("td", value, "right") for value in values]
        rows.append(_render_cell("td", label) + "".join(cells))
    if len(table) > MAX_VIEW_ROWS:
        rows.append(_render_cell("td", f"and {len(table) - MAX_VIEW_ROWS:,} more"))
    body = "".join(f"<tr>{row}</tr>" for row in rows)
    return f'<table style="margin: 0.4em 0">{body}</table>'


def _render_cell(tag: str, value: object, alignment: str = "left") -> str:
    """Return a table cell that contains `value` as escaped text."""
    return f'<{tag} style="{_CELL_STYLE}{alignment}">{escape(str(value))}</{tag}>'
