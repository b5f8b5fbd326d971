"""Compilation of LaTeX in the two-column templates."""

import re
import shutil
import subprocess

import pytest

TEMPLATES = {"acmart": "sigconf", "IEEEtran": "conference"}


def compile_latex(directory, source):
    """Compile `source` in `directory`, assert that no box overflows, and return the path of the PDF."""
    for program in ("pdflatex", "kpsewhich"):
        if not shutil.which(program):
            pytest.skip(f"requires {program}")
    template = re.search(r"^\\documentclass.*\{(\w+)\}", source, re.MULTILINE)[1]
    if subprocess.run(["kpsewhich", f"{template}.cls"], capture_output=True).returncode:
        pytest.skip(f"requires LaTeX's {template}.cls")
    (directory / "main.tex").write_text(source, encoding="utf-8")
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "main"]
    process = subprocess.run(command, cwd=directory, capture_output=True, text=True, errors="replace")
    assert process.returncode == 0, process.stdout[-2000:]
    log = (directory / "main.log").read_text(errors="replace")
    assert re.findall(r"Overfull.*|Float too large.*|.*multiply defined.*", log) == []
    return directory / "main.pdf"


def make_document(body, template="IEEEtran"):
    preamble = rf"\documentclass[{TEMPLATES[template]}]{{{template}}}\usepackage{{booktabs,graphicx}}"
    start = r"\begin{document}\title{Title}\author{Author}\maketitle Text."
    return "\n".join([preamble, start, body, r"\end{document}"])


def extract_words(pdf):
    """Return each word of `pdf` with its height in points."""
    if not shutil.which("pdftotext"):
        pytest.skip("requires pdftotext")
    page = subprocess.run(["pdftotext", "-bbox", pdf, "-"], capture_output=True, text=True, check=True).stdout
    words = re.findall(r'yMin="(.*?)".*?yMax="(.*?)">(.*?)</word>', page)
    return [(word, float(bottom) - float(top)) for top, bottom, word in words]
