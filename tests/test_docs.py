"""The manual's code runs, its links lead somewhere, and its reference is complete."""

import dataclasses
import re
from pathlib import Path

import pytest

from jaxboost.training.options import Options

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CODE = {
    page.name: re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)
    for page in PAGES
}


@pytest.mark.parametrize("page", [name for name, blocks in CODE.items() if blocks])
def test_a_pages_code_runs_from_top_to_bottom(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for block in CODE[page]:
        exec(compile(block, page, "exec"), names)


def test_links_lead_to_files():
    links = [
        (page, link)
        for page in PAGES
        for link in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text("utf-8"))
    ]
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []


def test_every_option_is_in_the_reference():
    reference = (ROOT / "docs" / "api.md").read_text("utf-8")
    assert [
        field.name for field in dataclasses.fields(Options) if f"`{field.name}`" not in reference
    ] == []
