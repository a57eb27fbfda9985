"""The report, in a real browser where one is installed."""

import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pygraphviz
import pytest
from playwright.sync_api import sync_playwright
from support import normal
from tool_models import cnn, decoder, parsed, saved, with_branch, with_unknown_op

import fusewright as fw
from fusewright import ops
from fusewright.ir import originating_from
from fusewright.machine.variants import VARIANTS, overriding
from fusewright.rewrite import need, rule
from fusewright.tools import report_html, to_dot
from fusewright.tools.report import folding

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


def tab(page, name):
    page.get_by_role("tab", name=name).click()


def pane(page, name):
    return page.get_by_role("region", name=name, exact=True)


def column(page, name):
    """The visible cells under this heading, in the first table that has it."""
    table = page.locator("table:visible").filter(has=page.get_by_role("button", name=name)).first
    place = table.locator("th").all_inner_texts().index(name)
    return table.locator(f"td:nth-child({place + 1})").all_inner_texts()


def facts(page):
    return dict(zip(*(page.locator(f"#facts {tag}").all_inner_texts() for tag in ("dt", "dd")), strict=True))


def lies_within(inner, outer):
    a, b = inner.bounding_box(), outer.bounding_box()
    ends = (("x", "width"), ("y", "height"))
    return all(b[start] - 1 <= a[start] and a[start] + a[size] <= b[start] + b[size] + 1 for start, size in ends)


def test_a_source_node_leads_to_its_kernel(opened, fusewright):
    assert fusewright("show cnn.onnx -o report.html --profile").status == 0
    page = opened(Path("report.html").read_text(encoding="utf-8"))
    names = ["Summary", "Graphs", "Layers", "Rules", "Kernels", "Profile", "Arena"]
    assert page.get_by_role("tab").all_inner_texts() == names
    tab(page, "Graphs")
    pane(page, "Source").locator(".box", has_text="Relu").click()
    pane(page, "Kernels").locator(".box.selected").first.click()
    assert "Conv_c1, Relu_r1" in page.inner_text("#details")
    tab(page, "Profile")
    assert "random inputs: image float32[1, 3, 8, 8]" in page.inner_text("#views")
    assert all(0 <= int(text.rstrip("%")) <= 100 for text in column(page, "of peak"))
    assert set(column(page, "limited by")) <= {"arithmetic", "L1"}


def test_it_opens_on_a_summary(opened, tmp_path):
    (folder := tmp_path / "tiny_llama" / "onnx").mkdir(parents=True)
    page = opened(report_html(saved(decoder(1), folder / "model.onnx"), state="auto"))
    assert page.title() == "tiny_llama/onnx/model.onnx"
    assert list(zip(column(page, "role"), column(page, "name"), strict=True)) == [
        ("input", "x0"),
        ("input", "attention_mask"),
        ("output", "x1"),
        ("state", "past_0_key ← present_0_key"),
        ("state", "past_0_value ← present_0_value"),
    ]
    assert (facts(page)["nodes"], facts(page)["weights"][:3], facts(page)["host nodes"]) == ("24", "264", "none")
    assert "made-up sizes" in page.inner_text("#views") and "arena" in facts(page)["memory"]
    shares = [float(text.rstrip("%")) for text in column(page, "share")]
    assert len(shares) > 3 and shares == sorted(shares, reverse=True)


def test_the_summary_names_host_nodes(opened):
    text = "g (float[2] x) => (string[2] y) { a = Exp(x) \n y = Cast <to = 8> (a) }"
    page = opened(report_html(parsed(text)))
    assert (facts(page)["host nodes"], facts(page)["kernels"]) == ("1", "1")
    assert "Cast_y" in page.get_by_role("table", name="Nodes that run on the host").inner_text()


def test_the_kernels_around_a_host_node_that_gives_no_tensor(opened):
    text = """g (float[n, 2] x) => (seq(map(int64, float)) y) {
        p = Softmax(x)
        y = ai.onnx.ml.ZipMap <classlabels_int64s = [3, 7]> (p)
    }"""
    (model := parsed(text)).opset_import.add(domain="ai.onnx.ml", version=1)
    page = opened(report_html(model))
    assert not page.inner_text("#notes") and column(page, "type")[-1].startswith("sequence of")
    tab(page, "Kernels")
    assert column(page, "source nodes") == ["Softmax_p"]


def test_branches_open_and_count_on_every_tab(opened):
    feed = {"flag": np.array(True), "x": normal(4, 8)}
    page = opened(report_html(with_branch(), feed=feed, profile=True))
    assert int(facts(page)["kernels"]) >= 3 and facts(page)["nodes"] == "5"
    tab(page, "Graphs")
    source = pane(page, "Source")
    source.get_by_text("Open").click()
    assert source.locator(".box .title").all_text_contents() == ["x", "MatMul", "Tanh", "MatMul", "output_0"]
    assert pane(page, "Kernels").locator(".box.product").count() == 2
    source.get_by_role("combobox").select_option("else branch")
    assert pane(page, "Optimised").locator(".box", has_text="negative").count() == 1
    source.get_by_role("button", name="Back").click()
    assert source.locator(".box.selected").text_content().startswith("If")
    tab(page, "Layers")
    assert column(page, "layer") == ["If_y", "then branch", "wide", "a", "else branch", "b"]
    tab(page, "Kernels")
    assert column(page, "source nodes")[:6] == ["If_y", "", "wide, bent", "a", "", "b"]
    tab(page, "Profile")
    assert [bool(text) for text in column(page, "of peak")[:6]] == [False, False, True, True, False, False]
    assert column(page, "limited by")[5] == "did not run"
    tab(page, "Arena")
    assert page.locator(".arena .body").count() == 2 and "float32[4, 64]" in column(page, "type")


def test_kernels_show_their_variants(opened):
    x = ops.input("x", [1, 32, 16, 16])
    with overriding(force=["winograd"]):
        page = opened(report_html(fw.Graph([x], ops.conv(x, normal(32, 32, 3, 3))), profile=True))
    for name in ("Profile", "Kernels"):
        tab(page, name)
        assert any("winograd" in text.split(", ") for text in column(page, "variant"))
    assert VARIANTS["winograd"].summary in column(page, "what it is")


def test_a_loops_body_opens(opened):
    x = ops.input("x", [4])
    page = opened(report_html(fw.Graph([x], ops.while_loop(lambda step, h: [True, ops.sin(h)], [x], 5))))
    tab(page, "Graphs")
    pane(page, "Source").get_by_text("Open").click()
    assert "sin" in pane(page, "Kernels").locator(".box.selected").text_content() + page.inner_text("#details")
    assert pane(page, "Kernels").get_by_role("combobox").input_value() == "loop body"


def test_the_arena_marks_its_peak_and_what_is_live_there(opened):
    x = ops.input("x", [4, 8])
    small = x @ normal(8, 16)
    y = (small @ normal(16, 64)) @ normal(64, 32) @ normal(32, 16) + small
    page = opened(report_html(fw.Graph([x], y), optimize=False))
    tab(page, "Arena")
    assert page.locator("text.peak").text_content() == f"peak: {4 * 4 * (16 + 64 + 32) / 1000:.2f} kB at kernel 2"
    assert column(page, "type") == ["float32[4, 64]", "float32[4, 32]", "float32[4, 16]"]
    assert page.locator(".arena .at-peak").count() == 3
    page.locator(".arena .at-peak").first.click()
    assert "from kernel 0 to kernel 3" in page.inner_text("#details")


def test_tables_sort_by_number_and_by_name(opened):
    page = opened(report_html(cnn()))
    tab(page, "Layers")
    orders = []
    for name in ("operations", "operations", "operations", "parameters", "ops"):
        page.get_by_role("button", name=name).locator("visible=true").click()
        orders.append([text.split("_")[1] for text in column(page, "layer")])
        assert page.locator(":focus").inner_text() == name
    c1, c2, dense = "c1", "c2", "product"
    assert orders == [[c2, c1, dense], [dense, c1, c2], [c1, c2, dense], [c2, c1, dense], [c1, c2, dense]]


def test_a_button_fits_a_graph_to_the_window(opened):
    page = opened(report_html(decoder(1)))
    tab(page, "Graphs")
    canvas = pane(page, "Source").locator(".canvas")
    assert not lies_within(canvas.locator("svg"), canvas)
    pane(page, "Source").get_by_role("button", name="Fit").click()
    assert lies_within(canvas.locator("svg"), canvas)


def test_the_keyboard_reaches_everything_and_its_focus_shows(opened):
    page = opened(report_html(with_branch()))

    def press(*keys):
        for key in keys:
            page.keyboard.press(key)
            assert page.locator(":focus-visible").evaluate("e => getComputedStyle(e).outlineStyle") != "none"
        assert page.locator(":focus").is_visible()
        return page.locator(":focus").text_content()

    assert press("Tab", "ArrowRight") == "Graphs"
    assert press(*["Tab"] * 5).startswith("flag")
    assert press("ArrowDown", "ArrowDown").startswith("If")
    assert press("Enter").startswith("MatMul")
    assert press("Escape").startswith("If")
    page.locator("#details button").last.focus()
    press("Enter")
    assert page.locator(":focus").evaluate("e => e.closest('#views') !== null")
    assert page.get_by_role("tab", selected=True).inner_text() != "Graphs"


def test_search_finds_the_files_attributes_by_name(opened):
    page = opened(report_html(cnn()))
    tab(page, "Graphs")
    page.fill("#search", "pads")
    assert page.inner_text("#found") == "1 found"
    page.press("#search", "Enter")
    assert "Conv_c1" in page.inner_text("#details") and "[1, 1, 1, 1]" in page.inner_text("#details")


def test_a_link_reaches_a_row_that_the_search_hides(opened):
    page = opened(report_html(cnn()))
    tab(page, "Layers")
    page.fill("#search", "softmax")
    page.locator("tbody tr:visible").click()
    page.fill("#search", "nothing has this")
    page.locator("#details dt:text-is('Table of kernels') + dd button").first.click()
    assert page.locator("tr.selected:focus").is_visible() and page.input_value("#search") == ""


def test_a_click_on_a_kernel_scrolls_to_its_own_node(opened):
    lines = [f"y{step + 1} = Gemm(y{step}, w{step}, shared)" for step in range(18)]
    text = "g (float[4, 4] y0, float[16] bias) => (float[4, 4] y18) { shared = Reshape(bias, square) \n %s }"
    weights = {f"w{step}": normal(4, 4) + step for step in range(18)}
    page = opened(report_html(parsed(text % "\n".join(lines), square=np.int64([4, 4]), **weights)))
    tab(page, "Graphs")
    pane(page, "Kernels").locator(".box.product").last.click()
    assert "Reshape_shared" in page.inner_text("#details")
    source = pane(page, "Source")
    assert lies_within(source.locator(".box.selected", has_text="Gemm"), source.locator(".canvas"))


def test_a_decoders_layers_are_folded(opened):
    page = opened(report_html(decoder(30), state="auto"))
    assert page.locator("tbody tr").count() < 40
    tab(page, "Graphs")
    for name in ("Source", "Optimised", "Kernels"):
        assert re.match("(29|30) × block", pane(page, name).locator(".box.group").first.text_content())
        assert pane(page, name).locator(".box").count() < 40
    page.fill("#search", "Softmax_p17")
    page.press("#search", "Enter")
    assert pane(page, "Source").locator(".box.selected.match").text_content().startswith("Softmax")
    assert re.match("block 1[78] of", pane(page, "Kernels").get_by_role("combobox").input_value())
    page.locator("#details dt:text-is('Layers') + dd button").click()
    assert "MatMul_s17" in page.locator("tr:focus").inner_text() and page.locator("tbody tr:visible").count() < 60


def test_a_long_graph_without_repeats_is_drawn_a_part_at_a_time(opened, monkeypatch):
    monkeypatch.setattr(folding, "MOST_BOXES", 40)
    x = state = ops.input("x", [8])
    for step, choice in enumerate(np.random.default_rng(0).integers(4, size=300)):
        with originating_from([f"step{step}/mix"]):
            state = (ops.sin, ops.cos, ops.tanh, ops.erf)[choice](state)
    page = opened(report_html(fw.Graph([x], state), skip=["lower.fusion"]))
    tab(page, "Graphs")
    assert pane(page, "Source").locator(".box").count() == 16
    page.fill("#search", "step290/")
    page.press("#search", "Enter")
    assert pane(page, "Source").get_by_role("combobox").input_value() == "part 15 of 16"
    page.fill("#search", "")
    page.locator("#details dt:text-is('Table of kernels') + dd button").click()
    assert "step290/mix" in page.locator("tr:focus").inner_text() and "251 to 300" in page.inner_text("#views")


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
    assert page.locator(".box").count() == 3
    page.fill("#search", "STEP437/ tanh")
    page.press("#search", "Enter")
    assert page.inner_text("#found") == "1 of 1" and "step437/mix" in page.inner_text("#details")
    assert 0 < page.locator(".box.selected").bounding_box()["y"] < 540


def test_names_stay_text(opened):
    page = opened(report_html(awkward_graph()))
    tab(page, "Graphs")
    page.locator(".box", has_text="exp").first.click()
    assert page.title() == AWKWARD and AWKWARD in page.inner_text("#details")
    assert page.locator("img").count() == 0


def test_unsupported_ops_are_marked(opened, tmp_path):
    page = opened(report_html(saved(with_unknown_op(), tmp_path / "odd.onnx")))
    tab(page, "Graphs")
    assert "Mystery" in page.locator(".box.unsupported").first.text_content()
    assert "Mystery_b" in page.inner_text("#notes")


def test_dot_keeps_edges_and_names():
    assert len(pygraphviz.AGraph(string=to_dot(cnn())).edges()) == 10
    assert len(pygraphviz.AGraph(string=to_dot(with_branch())).subgraphs()) == 2
    drawing = pygraphviz.AGraph(string=to_dot(awkward_graph())).draw(format="svg", prog="dot").decode()
    assert "$data \\N &amp;lt; &quot;é" in drawing


def test_without_graphviz_the_report_says_what_to_install_and_notebooks_show_text(monkeypatch):
    monkeypatch.setitem(sys.modules, "pygraphviz", None)
    with pytest.raises(fw.Error, match="pip install pygraphviz"):
        report_html(cnn())
    assert fw.load(cnn())._repr_html_() is None
