"""The manual's examples run, its links lead somewhere, and it stays short."""

import re

import pytest

from tests.support.manual import PAGES, blocks_of, follow
from tests.support.processes import ROOT

WITH_EXAMPLES = [page for page in PAGES if any(block.is_followed for block in blocks_of(page))]


@pytest.mark.environment
@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.name)
def test_a_reader_can_follow_the_page(page, tmp_path):
    follow(page, tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_other_example_has_a_test(page):
    for block in blocks_of(page):
        if block.test:
            assert page.name in (ROOT / block.test).read_text(), block
        else:
            assert block.is_followed or block.language == "text", block


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"


def test_the_manual_stays_short():
    assert sum(len(page.read_text().split()) for page in PAGES) <= 30_000


def anchors_of(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
