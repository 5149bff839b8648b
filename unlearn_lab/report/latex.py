"""A table as LaTeX that needs only the package booktabs, and fits the 345 points of a standard article's line."""

import re

from unlearn_lab.report.names import readable
from unlearn_lab.report.table_formats import Table

_ROOM, _POINTS = 78, 4.35  # the characters in a line, and the width of one in the small type
_BREAK = r"\allowbreak{}"
_SPECIAL = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$", "\n": " "}
_SPECIAL |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}"}
_SPECIAL |= {character: f"\\{character}" for character in "&%$#_{}"}


def latex(table: Table) -> str:
    """Return one `tabular`, which holds the table's pieces one below the other, and then its legend."""
    lines = [r"\begin{tabular}{@{}l@{}}"]
    for widths in table.pieces(_ROOM):
        lines += [r"\footnotesize\setlength{\tabcolsep}{4pt}%", r"\begin{tabular}{@{}" + "l" * len(widths) + "@{}}"]
        rows = zip([table.headers, *table.texts], [[False] * len(table.columns), *table.bold], strict=True)
        header, *body = (
            " & ".join(_cell(texts[at], width, bold[at]) for at, width in widths.items()) + r" \\"
            for texts, bold in rows
        )
        lines += [r"\toprule", header, r"\midrule", *body, r"\bottomrule", r"\end{tabular} \\ \noalign{\medskip}"]
    legend = _cell(f"{table.title}. {table.legend}", _ROOM, False)
    return "\n".join([*lines, rf"\footnotesize {legend}", r"\end{tabular}", ""])


def _cell(text: str, width: int, bold: bool) -> str:
    wraps = len(text := readable(text)) > width
    parts = re.split(r"(?<=[_=/])|(?<=\S{14})(?=\S{4})", text) if wraps else [text]  # a job's name has no spaces
    text = _BREAK.join(re.sub("|".join(map(re.escape, _SPECIAL)), lambda m: _SPECIAL[m[0]], part) for part in parts)
    text = rf"\textbf{{{text}}}" if bold else text
    return rf"\parbox[t]{{{width * _POINTS:.0f}pt}}{{\raggedright {text}\strut}}" if wraps else text
