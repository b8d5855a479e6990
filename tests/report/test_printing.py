"""A report that is printed to PDF in Chromium or Firefox has all of its text and figures, within the margins."""

import json
import os
import re
import shutil
import subprocess
import time
import unicodedata
from base64 import b64decode

import pandas as pd
import pytest
from bs4 import BeautifulSoup
from conftest import RESOURCES, run_command
from playwright.sync_api import sync_playwright
from websockets.sync.client import connect

from knnpipe import tune
from knnpipe.report.explanations import explain_example_rows
from knnpipe.report.page import render_report
from knnpipe.report.plots import FIGURES
from knnpipe.report.provenance import build_provenance

TIMEOUT_SECONDS = 120
MARGIN_POINTS = 16 / 25.4 * 72  # That of @page in report.css.
BODY_FONT_POINTS = 10.5
FIGURE_SIZES = [(500, 250), (500, 1200), (900, 300)]  # In points: typical, taller than a page, and wider than a page.
FIREFOX_PREFERENCES = 'user_pref("network.dns.disabled", true);\nuser_pref("network.proxy.type", 0);\n'


def find_executable(*names):
    """Return the path of the first of ``names`` that is on PATH, or skip the test."""
    return next(filter(None, map(shutil.which, names)), None) or pytest.skip(f"needs {names[0]} on PATH")


def print_in_chromium(report_path):
    executable = find_executable("chromium")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=executable) as browser:
        page = browser.new_page()
        page.goto(report_path.as_uri())
        return page.pdf(format="A4")


def print_in_firefox(report_path):
    """Return the PDF from Firefox's WebDriver BiDi server. Playwright supports only its own build of Firefox."""
    executable = find_executable("firefox-esr", "firefox")
    profile_directory = report_path.with_name("firefox")
    profile_directory.mkdir()
    (profile_directory / "user.js").write_text(FIREFOX_PREFERENCES)
    command = [executable, "--headless", "--no-remote", "--profile", profile_directory, "--remote-debugging-port", "0"]
    # Firefox does not start as root if HOME belongs to another user.
    with subprocess.Popen(command, env=os.environ | {"HOME": str(profile_directory)}) as process:
        try:
            url = wait_for_bidi_url(process, profile_directory)
            with connect(url, proxy=None, max_size=None, open_timeout=TIMEOUT_SECONDS, ping_interval=None) as socket:
                send_command(socket, "session.new", capabilities={})
                context = send_command(socket, "browsingContext.create", type="tab")["context"]
                send_command(
                    socket, "browsingContext.navigate", context=context, url=report_path.as_uri(), wait="complete"
                )
                a4_size = {"width": 21.0, "height": 29.7}
                return b64decode(send_command(socket, "browsingContext.print", context=context, page=a4_size)["data"])
        finally:
            process.kill()


def wait_for_bidi_url(process, profile_directory):
    """Return the URL of the server, whose port Firefox writes to its profile once it listens."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        try:
            address = json.loads((profile_directory / "WebDriverBiDiServer.json").read_text())
        except FileNotFoundError, json.JSONDecodeError:
            time.sleep(0.1)
        else:
            return f"ws://{address['ws_host']}:{address['ws_port']}/session"
    pytest.fail(f"Firefox started no WebDriver BiDi server in {TIMEOUT_SECONDS} s (exit code: {process.returncode}).")


def send_command(socket, method, **parameters):
    """Return the result of a WebDriver BiDi command. No events are subscribed to, so the next message is its reply."""
    socket.send(json.dumps({"id": 1, "method": method, "params": parameters}))
    response = json.loads(socket.recv(TIMEOUT_SECONDS))
    assert response["type"] == "success", response
    return response["result"]


def create_svg(name, width, height):
    """Return a figure with a label in two opposite corners. A figure that is clipped or split loses one."""
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}pt" height="{height}pt" viewBox="0 0 {width} {height}"'
        f' font-family="sans-serif" font-size="16"><text x="2" y="18">start:{name}:</text>'
        f'<text x="{width - 2}" y="{height - 6}" text-anchor="end">end:{name}:</text></svg>'
    ).encode()


def normalize_text(text):
    """Return ``text`` without ligatures and whitespace, which depend on the font and on line wrapping."""
    return re.sub(r"\s", "", unicodedata.normalize("NFKC", text))


@pytest.fixture(scope="module")
def report_html():
    """A report with wide tables: seven metrics, large numbers and a long column name."""
    data = pd.read_csv(RESOURCES / "penguins.csv").rename(columns={"bill_depth_mm": "bill_depth_" * 6})
    data["body_mass_mg"] = 1000 * data.pop("body_mass_g")
    metrics = ["l1", "l2", "cosine", "chebyshev", "seuclidean", "mahalanobis", "gower"]
    experiment = tune(data, "body_mass_mg", models="knn,linear,dummy", k_values=[1, 15], metrics=metrics, folds=2)
    names = [name for name in FIGURES if name in experiment.tables]
    svgs = {name: create_svg(name, *FIGURE_SIZES[index % len(FIGURE_SIZES)]) for index, name in enumerate(names)}
    narrow_svgs = dict.fromkeys(names, create_svg("narrow", 270, 270))
    summary = experiment._summary
    provenance = build_provenance(experiment._config, summary, {})
    examples = explain_example_rows(experiment._results)
    return render_report(summary, provenance, svgs, narrow_svgs, experiment.tables, examples)


@pytest.fixture(scope="module", params=[print_in_chromium, print_in_firefox], ids=["chromium", "firefox"])
def pdf_path(request, report_html, tmp_path_factory):
    find_executable("pdftotext")
    report_path = tmp_path_factory.mktemp("printing") / "report.html"
    report_path.write_text(report_html)
    path = report_path.with_suffix(".pdf")
    path.write_bytes(request.param(report_path))
    return path


def run_pdftotext(pdf_path, option):
    return run_command("pdftotext", "-q", option, pdf_path, "-", cwd=pdf_path.parent)


def test_pdf_contains_all_text_including_closed_details(report_html, pdf_path):
    main = BeautifulSoup(report_html, "html.parser").main
    assert main.select("details:not([open]) table")
    for element in main.select("nav, .downloads"):
        element.decompose()
    printed_text = normalize_text(run_pdftotext(pdf_path, "-raw"))
    blocks = [block.get_text() for block in main.select("h2, h3, summary, p, li, figcaption, caption, tr")]
    assert [block for block in blocks if normalize_text(block) not in printed_text] == []


def test_pdf_contains_each_figure_on_one_page(report_html, pdf_path):
    names = [figure["id"] for figure in BeautifulSoup(report_html, "html.parser").select("figure")]
    assert len(names) >= len(FIGURE_SIZES)
    pages = [normalize_text(page) for page in run_pdftotext(pdf_path, "-raw").split("\f")]
    page_counts = {name: sum(f"start:{name}:" in page and f"end:{name}:" in page for page in pages) for name in names}
    assert page_counts == dict.fromkeys(names, 1)


def test_pdf_text_is_within_margins(pdf_path):
    for page in BeautifulSoup(run_pdftotext(pdf_path, "-bbox"), "html.parser")("page"):
        max_x = float(page["width"]) - MARGIN_POINTS + 2
        assert [word.text for word in page("word") if float(word["xmax"]) > max_x] == []


def test_pdf_is_not_shrunk_to_fit(pdf_path):
    words = BeautifulSoup(run_pdftotext(pdf_path, "-bbox"), "html.parser")("word")
    word = next(word for word in words if word.text == "evaluated")  # In the paragraph on the grid search.
    assert float(word["ymax"]) - float(word["ymin"]) >= BODY_FONT_POINTS
