import re
from importlib import import_module
from pathlib import Path
from unittest.mock import Mock

import pytest

from crosswind.config import SERVER_IMAGE_MEMORY
from crosswind.entrypoints import batch
from crosswind.entrypoints.batch.prompts import SAMPLING_COLUMNS
from crosswind.entrypoints.openai.settings import MIB, Settings
from crosswind.text.tools.formats import FORMATS

ROOT = Path(__file__).parents[1]
READMES = ENGLISH, CHINESE = ROOT / "README.md", ROOT / "README.zh-CN.md"
MANUAL = [ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = [*READMES, *MANUAL]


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


@pytest.mark.parametrize("readme", READMES, ids=lambda page: page.name)
def test_the_readmes_last_section_has_every_page(readme):
    table = prose(readme).rpartition("\n## ")[2]
    assert {page.relative_to(ROOT).as_posix() for page in MANUAL} <= set(links(table))


def commands(readme):
    """Its code blocks without their comments, and then its inline code."""
    blocks = re.findall(r"^```.*?^```", readme.read_text(encoding="utf-8"), flags=re.M | re.S)
    return [re.sub(r" +# .*", "", block) for block in blocks] + code_spans(prose(readme))


def code_spans(text):
    return re.findall(r"`([^`\n]+)`", text)


def test_the_two_readmes_have_the_same_commands_and_link_to_each_other():
    assert commands(CHINESE) == commands(ENGLISH) != []
    assert CHINESE.name in links(prose(ENGLISH)) and ENGLISH.name in links(prose(CHINESE))


def paragraph(page, beginning):
    """The one paragraph or table of a page that begins so."""
    (found,) = [each for each in prose(ROOT / "docs" / page).split("\n\n") if each.startswith(beginning)]
    return found


def rows(page, header):
    return [line.strip("| ").split(" | ") for line in paragraph(page, header).splitlines()[2:]]


def test_the_table_of_routes_has_every_route_and_ends_with_those_that_need_no_key():
    routes = re.findall(r"^(?:GET|POST) (/\S+)(.*)", (ROOT / "docs" / "public.txt").read_text("utf-8"), flags=re.M)
    listed = [code_spans(paths) for paths, _ in rows("serving.md", "| Route |")]
    assert {path for row in listed for path in row} == {path for path, _ in routes}
    assert {path for row in listed[-4:] for path in row} == {path for path, note in routes if "needs no key" in note}


def test_the_table_of_the_servers_limits_has_each_limit_with_its_default():
    defaults = {name: value for name, value in vars(Settings()).items() if name.startswith("max_")}
    shown = {name: f"{value:,}" for name, value in defaults.items()}
    shown["max_body_bytes"] = f"{defaults['max_body_bytes'] // MIB} MiB"
    shown["max_image_memory"] = f"{SERVER_IMAGE_MEMORY} MiB"
    listed = {flag: default for flag, default, _ in rows("serving.md", "| Flag |")}
    assert listed == {f"`--{name.replace('_', '-')}`": default for name, default in shown.items()}


def test_the_list_of_tool_parsers_is_complete():
    assert code_spans(paragraph("tools.md", "`deepseek_v3`")) == sorted(name for names in FORMATS for name in names)


def test_the_list_of_sampling_columns_is_complete():
    assert code_spans(paragraph("batch.md", "`allowed_token_ids`")) == sorted(SAMPLING_COLUMNS)


def test_the_table_of_stored_settings_has_those_that_come_from_flags():
    listed = {name for names, _ in rows("batch.md", "| Setting |") for name in code_spans(names)}
    assert batch._job_settings(Mock(), Mock(), Mock(), Mock()).keys() - listed == set()


@pytest.mark.parametrize(
    ("page", "constant", "words", "unit"),
    [
        ("offline.md", "sampling_params.MAX_CHOICES", "The maximum is {:,}.", 1),
        ("offline.md", "llm.offline.GC_THRESHOLD", "collector to {:,}.", 1),
        ("serving.md", "entrypoints.openai.body.MAX_JSON_NODES", " {:,} lists, objects and keys", 1),
        ("serving.md", "entrypoints.openai.body.MAX_JSON_STRINGS", " {:,} strings", 1),
        ("serving.md", "entrypoints.openai.protocol.MAX_JSON_VALUES", " {:,} values in total", 1),
        ("serving.md", "entrypoints.openai.protocol.MAX_CHAT_VALUES", "A chat body may have {:,} values", 1),
        ("serving.md", "entrypoints.openai.thread_pools.MAX_WAITING_BODIES", " {} times `--max-body-bytes`", 1),
        ("serving.md", "entrypoints.openai.tool_use.MAX_TOOLS", " {:,} tools", 1),
        ("serving.md", "text.long_text.LONG_TEXT_LENGTH", "more than {:,} characters", 1),
        ("decoding.md", "text.grammar.json_schema.MAX_LATE_PROPERTIES", " {} optional properties", 1),
        ("decoding.md", "text.grammar.json_schema.MAX_DEPTH", " {} levels", 1),
        ("decoding.md", "text.grammar.checker.MAX_CHARACTERS", "more than {:,} characters", 1),
        ("decoding.md", "text.grammar.checker.MAX_SECONDS", " {:g} s of CPU time", 1),
        ("decoding.md", "text.grammar.constraint.MAX_BAD_WORDS", " {:,} words", 1),
        ("decoding.md", "text.params_processor.MAX_BEAMS", "width is {:,}.", 1),
        ("decoding.md", "text.params_processor.MAX_COSTLY_BEAMS", "the server allow {}.", 1),
        ("batch.md", "entrypoints.batch.replicas.MAX_RESTARTS", "After {} restarts", 1),
        ("batch.md", "entrypoints.batch.tables.HEADER_WITHIN_LINES", "first {} lines", 1),
        ("images.md", "text.media.sources.MAX_FILE_BYTES", "| File size | {} MiB", MIB),
        ("images.md", "text.media.sources.FETCH_SECONDS", "| Download | {:g} s", 1),
        ("images.md", "text.media.sources.MAX_REDIRECTS", " {} redirects", 1),
        ("images.md", "text.media.decoding.MAX_PIXELS", "| Pixels | {} million", 10**6),
        ("images.md", "text.media.decoding.MAX_SIDE", " {:,} on a side", 1),
        ("images.md", "config.SERVER_IMAGE_MEMORY", "default is {} MiB", 1),
        ("images.md", "text.media.images.MAX_OPEN_BYTES", "requests | {} GiB", 1 << 30),
    ],
)
def test_a_limit_in_the_manual_is_the_codes(page, constant, words, unit):
    module, _, name = constant.rpartition(".")
    value = getattr(import_module(f"crosswind.{module}"), name)
    assert words.format(value // unit) in " ".join(prose(ROOT / "docs" / page).split())
