"""The report, in a real browser where one is installed."""

import shutil
import sys
from pathlib import Path

import pygraphviz
import pytest
from playwright.sync_api import sync_playwright
from tool_models import cnn, saved, with_unknown_op

import fusewright as fw
from fusewright import ops
from fusewright.ir import originating_from
from fusewright.rewrite import need, rule
from fusewright.tools import report_html, to_dot
from fusewright.tools.report import diagram

AWKWARD = '</script><img src=x onerror="throw 1"> <!-- $data \\N &lt; "é'
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=FLAGS)


@pytest.fixture
def opened(browser, tmp_path):
    """Opens HTML offline. A script error, a console message or a request for anything else fails the test."""
    page, troubles, file = browser.new_page(offline=True), [], tmp_path / "page.html"
    page.on("pageerror", lambda error: troubles.append(error))
    page.on("console", lambda message: troubles.append(message.text))
    page.on("request", lambda request: request.url == file.as_uri() or troubles.append(request.url))

    def open_page(html):
        file.write_text(html, encoding="utf-8")
        page.goto(file.as_uri())
        return page

    yield open_page
    page.close()
    assert not troubles


def awkward_graph():
    x = ops.input(AWKWARD, [AWKWARD, 2])
    with originating_from([AWKWARD]):
        return fw.Graph([x], ops.exp(x), name=AWKWARD)


def test_a_source_node_leads_to_its_kernel(opened, fusewright):
    assert fusewright("show cnn.onnx -o report.html --profile").status == 0
    page = opened(Path("report.html").read_text(encoding="utf-8"))
    assert page.get_by_role("tab").all_inner_texts() == ["Graphs", "Layers", "Rules", "Kernels", "Profile", "Arena"]
    page.locator(".pane").first.locator(".box", has_text="relu").click()
    page.locator(".pane").last.locator(".box.selected").first.click()
    assert "Conv_c1, Relu_r1" in page.inner_text("#details")
    page.get_by_role("tab", name="Arena").click()
    page.locator(".arena .box").first.click()
    assert "from kernel" in page.inner_text("#details")


def test_near_misses_give_their_reasons(opened):
    @rule(lambda x: ops.tanh(x))
    def picky(x):
        need(False, "the moon is wrong")

    page = opened(report_html(cnn(), rules=[picky]))
    page.get_by_role("tab", name="Rules").click()
    page.fill("#search", "picky moon")
    assert all(
        "the moon is wrong" in row and "Tanh_t2" in row for row in page.locator("tbody tr:visible").all_inner_texts()
    )
    assert page.locator("tbody tr:visible").count()


def test_search_brings_one_of_a_thousand_nodes_into_view(opened):
    x = state = ops.input("x", [8])
    for step in range(500):
        with originating_from([f"step{step}/mix"]):
            state = ops.tanh(state) * x
    page = opened(fw.Graph([x], state)._repr_html_()).frames[1]
    assert page.locator(".box").count() == 1002
    page.fill("#search", "STEP437/ tanh")
    page.press("#search", "Enter")
    assert page.inner_text("#found") == "1 of 1" and "step437/mix" in page.inner_text("#details")
    assert 0 < page.locator(".box.selected").bounding_box()["y"] < 540


def test_names_stay_text(opened):
    page = opened(report_html(awkward_graph()))
    page.locator(".box", has_text="exp").first.click()
    assert page.title() == AWKWARD and AWKWARD in page.inner_text("#details")
    assert page.locator("img").count() == 0


def test_unsupported_ops_are_marked(opened, tmp_path):
    page = opened(report_html(saved(with_unknown_op(), tmp_path / "odd.onnx")))
    assert "Mystery" in page.locator(".box.unsupported").first.text_content()
    assert "Mystery_b" in page.inner_text("#notes")


def test_a_graph_too_large_to_draw_is_listed(opened, monkeypatch):
    monkeypatch.setattr(diagram, "MOST_DRAWN_BOXES", 3)
    assert "Conv_c2" in opened(report_html(cnn())).locator(".pane table").first.inner_text()


def test_dot_keeps_edges_and_names():
    assert len(pygraphviz.AGraph(string=to_dot(cnn())).edges()) == 10
    drawing = pygraphviz.AGraph(string=to_dot(awkward_graph())).draw(format="svg", prog="dot").decode()
    assert "$data \\N &amp;lt; &quot;é" in drawing


def test_without_graphviz_the_report_says_what_to_install_and_notebooks_show_text(monkeypatch):
    monkeypatch.setitem(sys.modules, "pygraphviz", None)
    with pytest.raises(fw.Error, match="pip install pygraphviz"):
        report_html(cnn())
    assert fw.load(cnn())._repr_html_() is None
