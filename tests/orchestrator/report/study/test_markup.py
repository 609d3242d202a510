import re
import shutil
import string
import subprocess
from html import unescape

import pytest
from markdown_it import MarkdownIt

from orchestrator.report.study.markup import Bold, Table, as_latex, as_markdown

TEXTS = [
    *("[1]", "*x*", "_x_", "a_b", "`x`", "<b>x</b>", "a|b", r"a\|b", "&amp;", "[x](y)", "~~x~~"),
    *(r"\input{x}", "50%", "é中😀ð«", string.punctuation),
]


def table_of(texts):
    rows = [[text, Bold("−1.0 ± 2%†")] for text in texts]
    return Table("name", "Title", "A caption.", ["a.b_c", "NLL"], 1, [rows[:1], rows[1:]])


def test_markdown_shows_every_text_as_it_is():
    text = as_markdown(table_of([*TEXTS, "two\nlines"]))
    page = MarkdownIt().enable(["table", "strikethrough"]).render(text)
    shown = re.findall("<td>([^<]*)</td>", page)
    assert list(map(unescape, shown)) == [*TEXTS, r"two\nlines"]
    assert page.count("<strong>−1.0 ± 2%†</strong>") == len(shown)


def test_latex_leaves_no_command_or_option_in_a_text():
    lines = as_latex(table_of([r"\input{x}", "[1] 5% a--b\n&中"])).splitlines()
    assert lines[1:6] == [
        r"\begin{tabular}{lr}",
        r"\toprule",
        r"a.b\_c & NLL \\",
        r"\midrule",
        r"\textbackslash{}input\{x\} & \textbf{$-$1.0 $\pm$ 2\%$^\dagger$} \\",
    ]
    assert lines[7].startswith(r"{[}1{]} 5\% a-{}-b\textbackslash{}n\&(U+4E2D) & ")
    by_cell = as_latex(table_of(["5%", "b"])._replace(axes=1)).splitlines()
    assert by_cell[3:6] == [r"NLL \\", r"\midrule", r"\multicolumn{1}{l}{\emph{a.b\_c = 5\%}} \\"]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
def test_latex_compiles_with_any_text(tmp_path):
    table = table_of([string.punctuation, *TEXTS, *map(chr, range(400))])
    (tmp_path / "t.tex").write_text(as_latex(table) + as_latex(table._replace(axes=1)))
    paper = r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{t}\end{document}"
    (tmp_path / "paper.tex").write_text(paper)
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "paper.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, check=False)
    assert done.returncode == 0, done.stdout[-600:]
