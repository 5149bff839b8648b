"""A table as LaTeX that needs only the package booktabs, and fits the 345 points of a standard article's line."""

import itertools
import math
import re

from unlearn_lab.report.names import readable
from unlearn_lab.report.table_formats import Table

_ROOM, _POINTS = 78, 4.35  # the characters in a line, and the width of one in the small type
_LINES = 44  # of one piece, which then fits on a page
_BREAK = r"\allowbreak{}"
_SPECIAL = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$", "\n": " "}
_SPECIAL |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}"}
_SPECIAL |= {character: f"\\{character}" for character in "&%$#_{}"}


def latex(table: Table) -> str:
    """Return the table's pieces as a `tabular` each, and then its legend. A page may break between them."""
    lines = [r"\begingroup\footnotesize\setlength{\tabcolsep}{4pt}%"]
    for widths in table.pieces(_ROOM):
        header = " & ".join(_cell(table.headers[at], width, False) for at, width in widths.items()) + r" \\"
        heights = (
            max(math.ceil(1.2 * len(row[at]) / width - 0.2) for at, width in widths.items()) for row in table.texts
        )
        pages = zip(itertools.accumulate(heights), table.texts, table.bold, strict=True)
        for _, rows in itertools.groupby(pages, lambda row: row[0] // _LINES):
            lines += [r"\noindent\begin{tabular}{@{}" + "l" * len(widths) + "@{}}", r"\toprule", header, r"\midrule"]
            lines += (
                " & ".join(_cell(texts[at], width, bold[at]) for at, width in widths.items()) + r" \\"
                for _, texts, bold in rows
            )
            lines += [r"\bottomrule", r"\end{tabular}\par\medskip"]
    return "\n".join([*lines, rf"\noindent {_cell(f'{table.title}. {table.legend}', _ROOM, False)}\par\endgroup", ""])


def _cell(text: str, width: int, bold: bool) -> str:
    wraps = len(text := readable(text)) > width
    parts = re.split(r"(?<=[_=/])|(?<=\S{14})(?=\S{4})", text) if wraps else [text]  # a job's name has no spaces
    text = _BREAK.join(re.sub("|".join(map(re.escape, _SPECIAL)), lambda m: _SPECIAL[m[0]], part) for part in parts)
    text = rf"\textbf{{{text}}}" if bold else text
    return rf"\parbox[t]{{{width * _POINTS:.0f}pt}}{{\raggedright {text}\strut}}" if wraps else text
