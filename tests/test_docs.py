import os
import re

import pytest
from integrations.launch import allow_the_compilers_warnings, as_under_torchrun
from support.docs import PAGES, ROOT, code_of

import composable_fsdp


def execute(code, name, folder):
    as_under_torchrun()
    allow_the_compilers_warnings()
    before = os.getcwd()
    os.chdir(folder)
    try:
        exec(compile(code, name, "exec"), {"__name__": "page"})
    finally:
        os.chdir(before)


@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page)], ids=lambda page: page.name)
def test_the_code_of_a_page_runs_on_two_ranks(wire, page, tmp_path):
    wire(execute, code_of(page), page.name, tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]


def test_the_reference_has_every_public_name():
    text = (ROOT / "docs" / "api.md").read_text()
    assert [name for name in composable_fsdp.__all__ if name not in text] == []
