"""The manual's links lead somewhere, and it covers every public name, option and rule."""

import ast
import re
from dataclasses import fields

import pytest

from layerboard.diagnosis.finding import RULES
from layerboard.session.options import Options
from tests.support.processes import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def prose_of(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings}


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors_of(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    links = re.findall(r"\]\((?!http)([^)]+)\)", prose_of(page))
    assert [each for each in links if not leads_somewhere(page, each)] == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [each.name for each in ROOT.glob("docs/*.md") if f"docs/{each.name}" not in readme] == []


def test_the_reference_has_every_public_name():
    packages = [ROOT / "core/layerboard/__init__.py", *ROOT.glob("integrations/*/*/__init__.py")]
    lists = re.findall(r"__all__ = (\[.*?\])", "".join(map(prose_of, packages)), re.DOTALL)
    names = {name for each in lists for name in ast.literal_eval(each)}
    assert {"read", "watch", "Board"} < names
    assert names - set(re.findall(r"`(\w+)", prose_of(ROOT / "docs/reference.md"))) == set()


def test_every_option_and_rule_is_described():
    described = set(re.findall(r"`(\w+)`", prose_of(ROOT / "docs/options.md")))
    assert {each.name for each in fields(Options)} - described == set()
    assert set(RULES) - anchors_of(ROOT / "docs/rules.md") == set()
