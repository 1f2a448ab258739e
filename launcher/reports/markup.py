"""HTML that is safe to show in a notebook. It sets no colour of text, so that it suits light and dark themes."""

import html
from collections.abc import Iterable, Mapping, Sequence

from launcher.reports.text import printable

TEXT = "text-align:left;white-space:pre-wrap;overflow-wrap:anywhere"
BOX = "font-family:monospace;font-size:90%;padding:4px 8px"
ALERT = f"{BOX};background:rgba(230,149,0,0.15);border-left:4px solid #e69500"
LOG = f"{BOX};background:rgba(128,128,128,0.12)"
BOLD = "font-weight:bold"


def page(*parts: str) -> str:
    # Without these classes, MathJax takes what stands between two prices for a formula.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def paragraph(text: str | None, style: str = "") -> str:
    return _element("div", text, f"margin:4px 0;{style}") if text else ""


def facts(values: Mapping[str, object]) -> str:
    """A row for each value that is known."""
    known = {name: value for name, value in values.items() if value not in (None, "")}
    return _table([_element("th", name) + _element("td", value) for name, value in known.items()])


def grid(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Nothing if there are no rows."""
    body = ["".join(_element("td", cell) for cell in row) for row in rows]
    return _table(body, "".join(_element("th", name) for name in header))


def _table(rows: Sequence[str], header: str = "") -> str:
    if not rows:
        return ""
    head = f"<thead><tr>{header}</tr></thead>" if header else ""
    body = "".join(f"<tr>{row}</tr>" for row in rows)
    table = f'<table style="margin:4px 0;table-layout:auto">{head}<tbody>{body}</tbody></table>'
    return f'<div style="max-height:30em;overflow:auto">{table}</div>'


def _element(tag: str, value: object, style: str = "") -> str:
    """The only place where text enters the HTML."""
    return f'<{tag} style="{TEXT};{style}">{html.escape(printable("" if value is None else str(value)))}</{tag}>'
