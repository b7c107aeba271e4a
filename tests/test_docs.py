"""Runs the examples in the manual.

A fenced block whose first line, or second after a shebang, is a comment with just a file name is
written to that file. Then each `console` block's commands must print what it shows, where `...`
stands for any text, and each other `python` block must run.
"""

import doctest
import re
import sys

import pytest

from tests.support.processes import ROOT, environment, run

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
FILE_NAME = re.compile(r"(?:#!.*\n)?# ([\w./-]+\.\w+)\n")
EVIDENCE = sorted((ROOT / "docs/evidence").glob("*.md"))
each_page = pytest.mark.parametrize(
    "page", PAGES + EVIDENCE, ids=lambda page: str(page.relative_to(ROOT))
)


def assert_session(text, folder):
    for step in re.split(r"^\$ ", text, flags=re.MULTILINE)[1:]:
        command, shown = re.split(r"(?<!\\)\n", step, maxsplit=1)
        done = run("bash", "-c", command, cwd=folder, env=environment(PYTHONPATH=None, CLONE=ROOT))
        lenient = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
        assert doctest.OutputChecker().check_output(shown, done.output, lenient), done.output


@each_page
def test_the_examples_run(page, tmp_path):
    for language, text in BLOCK.findall(page.read_text()):
        if named := FILE_NAME.match(text):
            (tmp_path / named[1]).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / named[1]).write_text(text)
        elif language == "console":
            assert_session(text, tmp_path)
        elif language == "python":
            assert run(sys.executable, "-c", text, cwd=tmp_path).stderr == ""


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_the_links_lead_somewhere(page):
    links = set(re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text())))
    for path, anchor in links:
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[1:] if f"{page.name})" not in readme] == []


def test_the_evidence_page_lists_every_page_of_evidence():
    index = (ROOT / "docs/evidence.md").read_text()
    assert [page.name for page in EVIDENCE if f"evidence/{page.name}" not in index] == []
