"""What the manual names exists, and what exists is in the manual."""

import re
import shlex

import interface
import pytest
from manual_pages import PAGES, ROOT, anchors, blocks, prose

import elastic_comm as ec

TEXT = "\n".join(page.read_text() for page in PAGES)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in readme] == []


def test_files_and_make_targets_exist():
    folders = "benchmarks|examples|tests|deploy|kernels|engine|elastic_comm"
    files = set(re.findall(rf"(?<![\w/])(?:{folders})/[\w/.-]*\.\w+", TEXT))
    assert len(files) > 20
    assert sorted(file for file in files if not (ROOT / file).exists()) == []
    targets = set(re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE))
    commands = [*re.findall(r"`(make .*?)`", TEXT), *(block.code for block in blocks("sh"))]
    named = re.findall(r"^make ([a-z][\w-]*)", "\n".join(commands), re.MULTILINE)
    assert "demo" in named
    assert set(named) <= targets


def command_lines():
    for block in blocks("sh"):
        for line in block.code.replace("\\\n", " ").splitlines():
            if line.startswith("elastic-comm "):
                yield shlex.split(re.sub(r"[][]", "", line), comments=True)[1:]


@pytest.mark.parametrize("words", list(command_lines()), ids=" ".join)
def test_command_lines_use_options_that_exist(words):
    command = interface.commands()[words[0]]
    command.make_parser(command.context_class(command, **command.context_settings)).parse_args(
        words[1:]
    )


def test_every_command_and_public_name_is_described():
    names = [f"elastic-comm {name}" for name in interface.commands()]
    for kind in (ec.Communicator, ec.Child, ec.Step, ec.Work):
        names += [name for name in dir(kind) if not name.startswith("_")]
    names += [name for name in ec.__all__ if not name.startswith("_")]
    assert [name for name in names if not re.search(rf"\b{name}\b", TEXT)] == []
