"""A table of text, and how it is written as LaTeX and as Markdown."""

import re
import unicodedata
from typing import NamedTuple

from members.data.preprocessing.names import printable

_LATEX = {
    **{one: rf"\{one}" for one in "&%$#_{}"},
    # After the end of a row, LaTeX would take these for its options.
    **{one: f"{{{one}}}" for one in "[]*"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    '"': r"\texttt{\char34}",
    "±": r"$\pm$",
    "−": "$-$",
    "†": r"$^\dagger$",
}


class Bold(str):
    """The text of an entry that is the best of its group."""

    is_best = True


class Table(NamedTuple):
    """Rows of text in groups. The first `words` columns hold words, and the others numbers.

    `name` is that of its files. The caption holds none of the user's text. The first `axes`
    columns name a group's cell, in its first row.
    """

    name: str
    title: str
    caption: str
    headings: list[str]
    words: int
    groups: list[list[list[str]]]
    axes: int = 0


def as_latex(table: Table) -> str:
    r"""Write a `tabular` for the booktabs package, to `\input` into a table of one's own.

    A cell is named above its rows, since a column for each setting would not fit on a page.
    """
    headings, words = table.headings[table.axes :], table.words - table.axes

    def line(row: list[str]) -> str:
        cells = (
            rf"\textbf{{{_latex(one)}}}" if isinstance(one, Bold) else _latex(one) for one in row
        )
        return " & ".join(cells) + r" \\"

    lines = [
        f"% {table.caption}",
        rf"\begin{{tabular}}{{{('l' * words).ljust(len(headings), 'r')}}}",
        r"\toprule",
        line(headings),
    ]
    for group in table.groups:
        lines.append(r"\midrule")
        if settings := [f"{table.headings[at]} = {group[0][at]}" for at in range(table.axes)]:
            name = _latex(", ".join(settings))
            lines.append(rf"\multicolumn{{{len(headings)}}}{{l}}{{\emph{{{name}}}}} \\")
        lines += [line(row[table.axes :]) for row in group]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""])


def as_markdown(table: Table) -> str:
    def line(row: list[str]) -> str:
        cells = (
            f"**{_markdown(one)}**" if isinstance(one, Bold) else _markdown(one) for one in row
        )
        return f"| {' | '.join(cells)} |"

    sides = ["---" if at < table.words else "---:" for at in range(len(table.headings))]
    rows = [line(row) for group in table.groups for row in group]
    return "\n".join([table.caption, "", line(table.headings), line(sides), *rows, ""])


def one_line(text: str) -> str:
    return printable(text).replace("\n", r"\n").replace("\t", r"\t")


def _latex(text: str) -> str:
    escaped = "".join(_LATEX.get(one) or _typeset(one) for one in one_line(text))
    return re.sub(r"([-'])(?=\1)", r"\1{}", escaped)  # Two of these would be joined.


def _typeset(letter: str) -> str:
    """pdfLaTeX stops at a letter that its font lacks, so such a letter goes by its code."""
    is_accented = ord(letter) < 256 and unicodedata.normalize("NFD", letter)[0].isascii()
    return letter if is_accented or letter in "ßæÆøØ" else f"(U+{ord(letter):04X})"


def _markdown(text: str) -> str:
    # An underscore within a word starts no emphasis, and settings' names are full of them.
    return re.sub(r"[\\`*\[\]<>|~$&]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", one_line(text))
