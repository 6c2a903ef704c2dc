import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.M | re.S)


def links(text):
    """Those within the repository."""
    without_code = re.sub(r"`[^`\n]*`", "code", text)
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", without_code) if "://" not in link]


def anchors(page):
    """As GitHub makes them of headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), flags=re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    assert [link for link in links(prose(page)) if not resolves(page, link)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_file_that_is_named_in_the_text_or_in_a_command_exists(page):
    text = re.sub(r"\[[^][]*\]\([^)]*\)", "", page.read_text(encoding="utf-8"))  # links are checked above
    named = re.findall(r"(?<![\w/.-])(?:backends|benchmarks|core|docs|examples|plugins|tests)/[\w/.-]*[\w/]", text)
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_the_readmes_table_has_every_page():
    table = prose(ROOT / "README.md").partition("## Manual")[2]
    assert {page.relative_to(ROOT).as_posix() for page in PAGES[1:]} <= set(links(table))
