"""The generated reference page is current, and the manual has no broken links."""

import re
import runpy
from collections import Counter
from urllib.parse import unquote, urlsplit

import pytest
from conftest import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "config/README.md", *sorted((ROOT / "docs").glob("*.md"))]


def read_prose(page):
    """Return the text of a Markdown file without its fenced code blocks."""
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.MULTILINE | re.DOTALL)


def list_anchors(page):
    """Return the anchors that GitHub generates for the headings of a Markdown file."""
    headings = re.findall(r"^#+ +(.+?) *$", read_prose(page), re.MULTILINE)
    titles = (re.sub(r"\]\(.*?\)", "", heading) for heading in headings)
    slug_counts = Counter(re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles)
    return {f"{slug}-{index}" if index else slug for slug, count in slug_counts.items() for index in range(count)}


def find_broken_links(page):
    """Return the relative links and image sources in a Markdown file whose file or anchor does not exist."""
    text = re.sub(r"`[^`\n]*`", "", read_prose(page))
    broken_links = []
    for link in re.findall(r'(?:\]\(|\b(?:src|href)=")([^\s)"]+)', text):
        url = urlsplit(link)
        if url.scheme:
            continue
        path = page.parent / unquote(url.path) if url.path else page
        if not path.exists() or (url.fragment and path.suffix == ".md" and url.fragment not in list_anchors(path)):
            broken_links.append(link)
    return broken_links


def test_reference_page_is_current():
    expected = runpy.run_path(str(ROOT / "docs/make_reference.py"))["build_reference"]() + "\n"
    assert (ROOT / "docs/reference.md").read_text("utf-8") == expected, "Run `make reference`."


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_relative_links_resolve(page):
    assert find_broken_links(page) == []


def test_find_broken_links_reports_missing_files_and_anchors(tmp_path):
    (tmp_path / "other.md").write_text("# The `a_b.csv` file\n\n```sh\n# comment\n```\n")
    page = tmp_path / "page.md"
    page.write_text(
        "# Title\n[a](#title) [b](other.md#the-a_bcsv-file) [c](https://example.org/x.md) `[d](code.md)`\n"
        "[e](#absent) [`f`](other.md#comment) ![g](absent.png)\n"
    )
    assert find_broken_links(page) == ["#absent", "other.md#comment", "absent.png"]
