"""The dashboard, and pages of other sites, in a real browser."""

import http.server
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import paramserver as ps

from ..helpers import SUM, ZEROS, needs_module, needs_program
from ..nginx import behind_nginx

playwright = needs_module("playwright.sync_api")
expect = playwright.expect

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        expect.set_options(timeout=20_000)
        yield driver.chromium.launch(executable_path=needs_program("chromium"), args=QUIET)


@pytest.fixture
def page(browser):
    with browser.new_context() as context:
        yield context.new_page()


def test_the_dashboard(page, tmp_path):
    asked, faults = [], []
    page.on("request", lambda request: asked.append(request.url))
    page.on("pageerror", lambda error: faults.append(error))
    flags = {"token": "full", "read_token": "réad", "checkpoint_dir": tmp_path}
    with ps.local(servers=2, worker=0, **flags) as client, ThreadPoolExecutor() as pool:
        counted = {"admission": {"type": "count", "threshold": 1}, "initializer": ZEROS}
        items = client.sparse_table(
            "items", dim=2, optimizer={"type": "adagrad", "lr": 1}, **counted
        )
        items.push([2**64 - 1] * 3 + [5], [[1, 2]] * 4)
        client.sparse_table("large", dim=8, optimizer=SUM).push(range(5000), np.ones((5000, 8)))
        client.save_checkpoint("first", meta=MARKUP)
        barrier = client.barrier("round", workers=3, timeout=60)
        pool.submit(barrier.wait)

        page.goto(client.url)
        for token in ("wrong", "réad"):
            page.get_by_label("Token").fill(token)
            page.get_by_role("button", name="Show").click()
            expect(page.get_by_role("alert")).to_be_visible(visible=token == "wrong")
        rows = page.locator("#tables tr")
        expect(rows.nth(1)).to_contain_text("largesparse, dim 8, sum5K")
        expect(page.locator("#barriers")).to_contain_text("workers 1, 2, for")
        expect(page.locator("#servers tr")).to_contain_text(client.info()["peers"])
        expect(page.locator("#checkpoints")).to_contain_text(MARKUP)

        page.get_by_role("button", name="items").click()
        page.locator("#hot").get_by_role("button", name=str(2**64 - 1)).click()
        expected = ["weights-1, -1", "optimizer: sum9, 36", "count3", "to the table0"]
        for text in expected:
            expect(page.locator("#row")).to_contain_text(text)
        for typed, told in [("6", "It has no row"), (MARKUP, MARKUP)]:
            page.get_by_label("Id", exact=True).fill(typed)
            page.get_by_role("button", name="Look up").click()
            expect(page.locator("#row")).to_contain_text(told)
        assert page.locator("img, b").count() == 0

        with pytest.raises(ps.InvalidInput):
            items.push([1], [[np.nan, 0]])
        expect(rows.nth(2).locator(".alarm")).to_have_text("1")
        for worker in (1, 2):
            barrier.leave(worker)
        expect(page.locator("#barriers")).to_contain_text("no one")
        expect(rows.nth(1).locator("polyline")).to_have_count(6)
    expect(page.get_by_role("alert")).to_contain_text("Not up to date")
    assert faults == []
    assert all(url.startswith(client.url) for url in asked)


class Blank(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("content-type", "text/html")
        self.end_headers()

    def log_message(self, *_):
        pass


def test_another_sites_page_can_neither_read_nor_write(page, client, url, name):
    table = client.dense_table(name, size=1, optimizer=SUM)
    table.push([1])
    attempts = """async (table) => {
        const [body, json] = ['{"grads": [1]}', {"content-type": "application/json"}];
        const read = [];
        for (const [path, options] of [
            ["", {}],
            ["/push_dense", {method: "POST", body, headers: json}],
            ["/push_dense", {method: "POST", body, mode: "no-cors"}],
            ["/push_dense", {method: "POST", body: new Blob([body]), mode: "no-cors"}],
            ["/clear", {method: "POST", mode: "no-cors"}],
            ["", {method: "DELETE"}],
        ]) read.push(await fetch(table + path, options).then((r) => r.text(), () => ""));
        return read;
    }"""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Blank) as site:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        page.goto(f"http://127.0.0.1:{site.server_port}")
        assert page.evaluate(attempts, f"{url}/v1/tables/{name}") == [""] * 6
        site.shutdown()
    assert (table.pull(), table.stats()["version"]) == ([1], 1)

    page.goto(f"{url}/healthz")  # From the server's own origin, the same script does work.
    assert name in page.evaluate(attempts, f"{url}/v1/tables/{name}")[0]


@pytest.mark.parametrize("token", ["secret", None])
def test_the_dashboard_and_the_docs_behind_a_path_prefix(page, url, tmp_path, name, token):
    """Without a token, the server must be told the Host that the browser used."""
    strays, directives = [], "" if token else "proxy_set_header Host $http_host;"
    page.on("response", lambda reply: reply.status == 404 and strays.append(reply.url))
    with (
        ps.local(token=token) if token else ps.Client(url) as client,
        behind_nginx(client.url, tmp_path, directives) as proxied,
    ):
        client.sparse_table(name, dim=2, optimizer=SUM)
        page.goto(proxied)
        if token:
            page.get_by_label("Token").fill(token)
            page.get_by_role("button", name="Show").click()
        expect(page.locator("#tables")).to_contain_text(name)

        page.get_by_role("link", name="API").click()
        page.get_by_text("/readyz", exact=True).click()
        page.get_by_role("button", name="Try it out").click()
        with page.expect_response(f"{proxied}/readyz") as tried:
            page.get_by_role("button", name="Execute").click()
        assert tried.value.json() == {"status": "ready"}
    assert strays == []
