"""The site and the widgets, in real Chromium."""

import functools
import os
import re
import shutil
import signal
import subprocess
import threading
import urllib.request
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urldefrag, urlsplit

import pytest
from helpers import BIN, ROOT, cli, papermill, program, sets, spare_port, wait_for
from packaging.version import Version
from playwright.sync_api import expect, sync_playwright

from dsv4lab.report import site
from dsv4lab.runs import every_run
from dsv4lab.server import registry
from dsv4lab.tools import kv_plan

QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]
PREFIX = "/dsw-12345/"


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program("chromium"), args=QUIET)
        context = browser.new_context(viewport={"width": 1200, "height": 900})
        opened = context.new_page()
        opened.set_default_timeout(180_000)
        expect.set_options(timeout=180_000)
        opened.outside = []

        def refuse(route):
            opened.outside.append(route.request.url)
            route.abort()

        context.route(lambda url: urlsplit(url).hostname not in (None, "127.0.0.1"), refuse)
        yield opened
        browser.close()


class Silent(SimpleHTTPRequestHandler):
    def log_message(self, *arguments):
        pass


@pytest.mark.slow
@pytest.mark.needs("sweep")
def test_every_page_opens_clean_at_phone_width_from_a_file_and_under_a_sub_path(page, tmp_path):
    shutil.copytree(ROOT / "tests" / "stored" / "format-1", tmp_path / "outputs" / "runs" / "old")
    folder = site.build(tmp_path / "www" / "project").parent
    server = ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(Silent, directory=folder.parent)
    )
    threading.Thread(target=server.serve_forever, daemon=True).start()
    try:
        for base in (f"{folder.as_uri()}/", f"http://127.0.0.1:{server.server_port}/project/"):
            visit_every_page(page, folder, base)
    finally:
        server.shutdown()


def visit_every_page(page, folder, base):
    problems, waiting, seen = [], [f"{base}index.html"], set()
    page.on("console", lambda message: problems.append(message.text))
    page.on("requestfailed", lambda request: problems.append(request.url))
    page.set_viewport_size({"width": 375, "height": 700})
    while waiting:
        if (url := waiting.pop()) in seen:
            continue
        seen.add(url)
        page.goto(url)
        assert page.evaluate("document.documentElement.scrollWidth") <= 375, url
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)"), url
        for link, anchor in map(urldefrag, page.evaluate("[...document.links].map(a => a.href)")):
            assert (
                link.startswith(base) and (folder / unquote(link.removeprefix(base))).is_file()
            ), link
            assert (
                not anchor or f'id="{anchor}"' in (folder / unquote(link[len(base) :])).read_text()
            )
            if link.endswith(".html"):
                waiting.append(link)
    assert len(seen) + 1 == len(list(folder.rglob("*.html"))) and problems == page.outside == []
    page.goto(f"{base}runs/old/index.zh.html")
    page.locator("td.miss summary").first.click()
    expect(page.locator("td.miss li").first).to_contain_text("答错")
    signs = "[...document.querySelectorAll('.scroll')].filter(box => box.checkVisibility())"
    signs += ".map(b => [b.scrollWidth > b.clientWidth, getComputedStyle(b, '::before').display])"
    page.wait_for_function(f"{signs}.some(([wide, sign]) => wide && sign == 'block')")
    assert all(wide == (sign == "block") for wide, sign in page.evaluate(signs))
    assert page.evaluate("[...document.images].every(image => image.width <= 375)")


@pytest.fixture
def jupyter(tmp_path):
    cli("init", tmp_path)
    port = spare_port()
    options = {
        "ServerApp": {
            "ip": "127.0.0.1",
            "port": port,
            "base_url": PREFIX,
            "allow_root": True,
            "root_dir": tmp_path,
        },
        "IdentityProvider": {"token": "t"},
        "LabApp": {
            "news_url": None,
            "extension_manager": "readonly",
            "expose_app_in_browser": True,
        },
    }
    words = [
        f"--{owner}.{key}={value}"
        for owner, given in options.items()
        for key, value in given.items()
    ]
    own = {
        f"JUPYTER{name}_DIR": str(tmp_path / ".jupyter")
        for name in ("_CONFIG", "_DATA", "_RUNTIME")
    }
    never = "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"
    with subprocess.Popen(
        [BIN / "jupyter-lab", "--no-browser", never, *words], env=os.environ | own
    ) as server:
        url = f"http://127.0.0.1:{port}{PREFIX}"

        def answers():
            try:
                return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
                    f"{url}api"
                )
            except OSError:
                return None

        try:
            wait_for(answers)
            yield url
        finally:
            server.terminate()


def run_all(page, url, notebook):
    page.goto(f"{url}lab/tree/notebooks/{notebook}.ipynb?token=t&reset")
    page.wait_for_function(
        "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status == 'idle'"
    )
    page.evaluate("window.jupyterapp.commands.execute('notebook:run-all-cells')")


@pytest.mark.engine
@pytest.mark.slow
def test_the_widgets_drive_a_real_engine_behind_a_path_prefix(page, jupyter):
    page.set_viewport_size({"width": 1200, "height": 6000})  # JupyterLab draws only what is in view
    run_all(page, jupyter, "00_start_here")
    book = page.locator(".jp-Notebook")

    def press(name):
        book.get_by_role("button", name=name, exact=True).first.click()

    expect(book).to_contain_text("Found 12 of 12 keys")
    expect(book).to_contain_text("That does not fit in 1.39 GiB")
    handle = book.locator(".widget-slider", has_text="max-num-batched-tokens").locator(
        ".noUi-handle"
    )
    for _ in range(4):
        handle.press("ArrowLeft")
    expect(book).to_contain_text("needs 0.97 GiB")
    typed = book.locator("input[type=number]").nth(1)
    typed.fill("3113")
    typed.press("Enter")
    flags = {"max-model-len": 32768, "max-num-batched-tokens": 3113}
    plan = kv_plan.make(kv_plan.FLASH, Version("0.20.1"), flags, int(1.39 * kv_plan.GIB))
    expect(book).to_contain_text(plan.sentences()[0])
    expect(typed).to_have_value("3113")
    expect(book).to_contain_text("It asks mini-weak")
    expect(book.locator(".widget-html details[open]")).to_contain_text("target_tokens")
    press("Stop")
    expect(book).to_contain_text("Server: stopped")
    expect(book.get_by_role("button", name="Ask", exact=True)).to_be_disabled()
    press("Start")
    expect(book).to_contain_text("Server: starting")
    press("Cancel")
    expect(book).to_contain_text("Cancelled.")
    assert registry.known() == []
    press("Start")
    expect(book).to_contain_text("is healthy")
    expect(book).to_contain_text("Application startup complete")
    expect(book).to_contain_text("It asks mini-sound")
    press("Ask")
    expect(book).to_contain_text("Found 2 of 2 keys")
    press("Stop")
    wait_for(lambda: registry.known() == [])
    assert page.outside == []


@pytest.mark.slow
def test_the_report_is_read_inside_jupyterlab_behind_a_path_prefix(page, jupyter, toy, tmp_path):
    shutil.copytree(ROOT / "tests" / "stored" / "format-1", tmp_path / "outputs" / "runs" / "old")
    cli("run", toy, "--only", "launch,needle", *sets("engine.env.FAKE_FAULT=exit"))
    cli("run", toy, "--only", "needle", *sets("model.overrides.index_topk=64"))
    argv = [BIN / "dsv4lab", "run", toy, "--only", "needle", *sets("engine.env.FAKE_DELAY_S=1")]
    with subprocess.Popen([*argv, *sets("needle.repeats=99")]) as runner:
        wait_for(lambda: len(every_run("toy")) == 3 and every_run("toy")[2].records.of("needle"))
        runner.send_signal(signal.SIGINT)
    assert runner.returncode == 130
    refused = []
    page.on("response", lambda reply: reply.status == 403 and refused.append(reply.url))
    page.set_viewport_size({"width": 1200, "height": 1400})
    run_all(page, jupyter, "11_report")
    page.get_by_role("link", name="Open the report").click()
    report = page.frame_locator("iframe")
    shown = report.locator(".page:visible")

    def click(name):
        shown.get_by_role("link", name=name).first.click()

    def open_run(status, place=0):
        # Both kinds of page have badges in their headings, so each step waits for its own page.
        front_page = report.locator('.page[id^="index."]:visible')
        run_page = report.locator('.page[id^="runs/"]:visible')
        front_page.locator(f"h2:has(.badge.{status})").get_by_role("link").nth(place).click()
        expect(run_page.locator(f"h1 .badge.{status}")).to_be_visible()

    def pictures_load():
        expect(shown.locator("img").first).to_be_visible()
        shown.locator("img").evaluate_all("all => Promise.all(all.map(image => image.decode()))")

    expect(shown).to_contain_text("Latest runs")
    pictures_load()
    open_run("failed", 1)  # the launch, which came before the missed needles
    expect(shown.locator(".flow")).to_contain_text(re.compile("stopped here.*not reached", re.S))
    expect(shown.locator(".failure")).to_contain_text("lower max-num-batched-tokens")
    click("the server's log")
    expect(shown).to_contain_text("KV cache is needed")
    click("返回启动与关卡")
    expect(shown.locator("section:target")).to_contain_text("解决办法")
    click("报告")
    open_run("interrupted")
    expect(shown).to_contain_text("已保存的试验")
    expect(shown.locator("td.pass").first).to_contain_text("✓")
    click("报告")
    open_run("failed")
    pictures_load()
    shown.locator("td.miss summary").first.click()
    shown.get_by_text("配置与提示").first.click()
    expect(shown.locator("td.miss").first).to_contain_text("index_topk=64")
    click("完整提示")
    expect(shown).to_contain_text("secret retrieval key")
    click("返回大海捞针")
    click("已执行的笔记本")
    pictures_load()
    click("返回大海捞针")
    shown.locator("section:target a.switch").click()
    expect(shown.locator("section:target h2")).to_contain_text("Needles")
    expect(shown.locator("section:target h2")).to_be_in_viewport()
    assert refused == page.outside == []

    page.goto(f"{jupyter}lab/tree/outputs/site/index.html?token=t&reset")
    expect(report.get_by_text("Open report.html")).to_be_visible()


@pytest.mark.slow
def test_in_a_batch_each_widget_leaves_a_picture_or_a_table(toy, tmp_path):
    done = papermill(
        "00_start_here", tmp_path / "o.ipynb", tmp_path, profile=toy, keep_server=False
    )
    saved = (tmp_path / "o.ipynb").read_text()
    assert done.returncode == 0 and "widget-view" not in saved
    for shown in (
        "needs 13.17 GiB",
        "Servers: ",
        "The latest needles: 4 rows",
        "Runs: 1 rows",
        "no AMD GPU",
    ):
        assert shown in saved
