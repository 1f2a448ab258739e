"""HTML that is safe to show in a notebook. It sets no colour of text, so that it suits light and dark themes."""

import base64
import html
from collections.abc import Iterable, Mapping, Sequence

from launcher.display.text import printable

TEXT = "text-align:left;white-space:pre-wrap;overflow-wrap:anywhere"
BOX = "font-family:monospace;font-size:90%;padding:4px 8px"
ALERT = f"{BOX};background:rgba(230,149,0,0.15);border-left:4px solid #e69500"
LOG = f"{BOX};background:rgba(128,128,128,0.12)"
BOLD = "font-weight:bold"
DOCUMENT = (
    "body{font:15px/1.45 system-ui,sans-serif;max-width:1130px;margin:2em auto;padding:0 1em;color:#1a1a1a}"
    "h2{margin:1.4em 0 .4em;font-size:1.2em}table{border-collapse:collapse;font-variant-numeric:tabular-nums}"
    "th,td{padding:3px 14px 3px 0;border-bottom:1px solid #ddd;overflow-wrap:normal!important}"
    "th{position:sticky;top:0;background:white}"
    # On a phone each row becomes a block, in which every cell has its column's name.
    "@media(max-width:700px){thead,td:empty{display:none}div:has(>table){max-height:none!important}"
    "tr{display:flex;flex-wrap:wrap;padding:6px 0;border-bottom:1px solid #bbb}"
    "td{border:0;overflow-wrap:anywhere!important}"
    "td::before{content:attr(data-column);display:block;font-size:80%;color:#595959}}"
)


def page(*parts: str) -> str:
    # Without these classes, MathJax takes what stands between two prices for a formula.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def document(title: str, body: str) -> str:
    """Return a standalone page that may load nothing."""
    policy = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
    return (
        f'<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
        f'<meta name="viewport" content="width=device-width"><title>{html.escape(title)}</title>'
        f"<style>{DOCUMENT}</style></head><body>{_element('h1', title)}{body}</body></html>\n"
    )


def heading(text: str) -> str:
    return _element("h2", text)


def picture(png: bytes, description: str) -> str:
    source = f"data:image/png;base64,{base64.b64encode(png).decode()}"
    return f'<img alt="{html.escape(description)}" style="max-width:100%" src="{source}">'


def paragraph(text: str | None, style: str = "") -> str:
    return _element("div", text, f"margin:4px 0;{style}") if text else ""


def facts(values: Mapping[str, object]) -> str:
    """Return a table with a row for each value that is known."""
    known = {name: value for name, value in values.items() if value not in (None, "")}
    return _table([_element("th", name) + _element("td", value) for name, value in known.items()])


def grid(header: Sequence[str], rows: Iterable[Sequence[object]], *, scrolls: bool = True) -> str:
    """Return a table, or nothing if there are no rows."""
    body = ["".join(_element("td", cell, column=name) for name, cell in zip(header, row, strict=True)) for row in rows]
    return _table(body, "".join(_element("th", name) for name in header), scrolls=scrolls)


def _table(rows: Sequence[str], header: str = "", *, scrolls: bool = True) -> str:
    if not rows:
        return ""
    head = f"<thead><tr>{header}</tr></thead>" if header else ""
    body = "".join(f"<tr>{row}</tr>" for row in rows)
    table = f'<table style="margin:4px 0;table-layout:auto">{head}<tbody>{body}</tbody></table>'
    return f'<div style="{"max-height:30em;" * scrolls}overflow:auto">{table}</div>'


def _element(tag: str, value: object, style: str = "", column: str = "") -> str:
    """Return an element. This is the only way that text enters the HTML."""
    text = html.escape(printable("" if value is None else str(value)))
    label = f' data-column="{html.escape(printable(column))}"' if column else ""
    return f'<{tag}{label} style="{TEXT};{style}">{text}</{tag}>'
