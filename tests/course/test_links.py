"""A reader can follow the links from the first lesson to the last, in a clone or in a copy."""

import re

import nbformat
import pytest

from kernelsteps.cli.copy_out import course_files
from kernelsteps.runtime import sources
from tests.course.test_lessons import NOTEBOOKS

ROOT = sources.BUNDLED
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *NOTEBOOKS]
LESSONS = [path for path in NOTEBOOKS if path.parent.name != "extras" and path.stem != "project"]


def prose(path):
    if path.suffix == ".md":
        return path.read_text(encoding="utf-8")
    cells = nbformat.read(path, 4).cells
    return "\n".join(cell.source for cell in cells if cell.cell_type == "markdown")


def links(path, text=None):
    targets = re.findall(r"\]\((?!https?:|#)([^)#\s]+\.\w+)", text or prose(path))
    return [(path.parent / target).resolve() for target in targets]


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_every_link_leads_to_a_file(path):
    copied = {ROOT / file for file in course_files()}
    exists = copied.__contains__ if path in copied else lambda target: target.is_file()
    assert [target for target in links(path) if not exists(target)] == []


def test_a_copy_has_every_file_that_a_cell_names():
    named = {
        (path.parent / name).resolve()
        for path in NOTEBOOKS
        for cell in nbformat.read(path, 4).cells
        if cell.cell_type == "code"  # the prose also names what `make run` writes
        for name in re.findall(r'"([\w./-]+\.\w+)"', cell.source)
    }
    data = {file for file in named if file.is_file()}
    assert data and data - {ROOT / file for file in course_files()} == set()


def test_the_lessons_lead_on_in_the_order_of_the_map():
    order = list(
        dict.fromkeys(link for link in links(ROOT / "docs/course.md") if link in NOTEBOOKS)
    )
    assert sorted(order) == sorted(NOTEBOOKS)
    order = [path for path in order if path in LESSONS]
    following = [links(path, prose(path).rpartition("Next:")[2])[0] for path in order[:-1]]
    assert following == order[1:]
    assert all(ROOT / "docs/course.md" in links(path) for path in NOTEBOOKS)


def test_each_term_is_in_the_lesson_that_the_glossary_names():
    page = ROOT / "docs/glossary.md"
    rows = [row.split(" | ") for row in prose(page).splitlines() if ".ipynb" in row]
    texts = {path: " ".join(prose(path).lower().split()) for path in NOTEBOOKS}
    terms = {row[0].strip("| `").split(",")[0].lower(): links(page, row[2])[0] for row in rows}
    assert len(terms) > 100
    assert [term for term, path in terms.items() if term not in texts[path]] == []
