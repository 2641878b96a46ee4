"""Small pieces of HTML."""

from collections.abc import Iterable, Sequence
from html import escape

STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1a1a1a; background: #fff;
  max-width: 62rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h2 { margin: 2.5rem 0 .5rem; font-size: 1.35rem }
summary { margin: 1.25rem 0 .5rem; font-size: 1.1rem; font-weight: 600; cursor: pointer }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; display: block;
  overflow-x: auto; overflow-wrap: normal }
th, td { text-align: left; padding: .25rem 1.25rem .25rem 0; border-bottom: 1px solid #e5e5e5;
  vertical-align: top } th { vertical-align: bottom }
.numbers td + td { white-space: nowrap } .numbers td:first-child { min-width: 11rem }
.grid { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(19rem, 100%), 1fr));
  gap: 0 1.25rem; align-items: end }
.pair { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(24rem, 100%), 1fr));
  gap: 0 1.25rem }
figure { margin: .75rem 0 } figcaption { font-weight: 600 } svg { width: 100%; height: auto }
.key { display: inline-block; width: 1.4rem; margin-right: .4rem; vertical-align: middle }
td pre { font-size: .85rem; margin: 0; white-space: pre-wrap; overflow-wrap: anywhere;
  min-width: 10rem; max-height: 16rem; overflow-y: auto }
.legend > span { margin-right: 1.2rem; display: inline-block } .note { color: #595959 }
.rate { display: inline-block; width: 2.2rem; margin-right: -1rem; text-align: center }
.scale { position: relative; width: 16rem; height: 1.4rem; background: #f3f3f3 }
.scale > i { position: absolute; top: 25%; height: 50%; background: #8dc0de }
.scale > b { position: absolute; height: 100%; border-left: 2px solid #1a1a1a; margin-left: -1px }
"""


def table(headings: Sequence[str], rows: Iterable[Sequence[str]], kind: str = "text") -> str:
    """Make a table of headings and cells that are HTML already."""
    head = "".join(f"<th>{heading}</th>" for heading in headings)
    body = "".join(f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>" for row in rows)
    return f'<table class="{kind}"><tr>{head}</tr>{body}</table>'


def key(label: str, look: tuple[str, str]) -> str:
    """A label behind a sample of its line."""
    colour, line = look
    return f'<i class="key" style="border-top: 3px {line} {colour}"></i>{escape(label)}'


def figure(title: str, svg: str) -> str:
    return f"<figure><figcaption>{escape(title)}</figcaption>{svg}</figure>"


def section(title: str, body: str, *, shown: bool) -> str:
    """Make a section that the reader can fold."""
    return f"<details{' open' * shown}><summary>{title}</summary>{body}</details>"


def note(text: str) -> str:
    return f'<p class="note">{text}</p>'
