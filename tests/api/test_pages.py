"""/docs, proxies, and pages of other sites, in a real browser."""

import http.server
import threading

import pytest

import paramserver as ps

from ..helpers import SUM, needs_module
from ..nginx import behind_nginx

expect = needs_module("playwright.sync_api").expect


def test_the_first_steps_of_the_docs_work_as_they_are_offered(page):
    with ps.local() as client:
        page.goto(client.url)
        page.get_by_role("link", name="try the API in your browser").click()
        expect(page.locator(".info")).to_contain_text("First steps")
        replies = []
        for path in ("tables", "tables/{name}/push_sparse", "tables/{name}/pull_sparse"):
            route = page.locator(f'.opblock-post:has([data-path="/v1/{path}"])')
            route.locator(".opblock-summary-control").click()
            route.get_by_role("button", name="Try it out").click()
            with page.expect_response(f"**/v1/{path.format(name='items')}") as tried:
                route.get_by_role("button", name="Execute").click()
            replies.append(tried.value)
        assert [reply.status for reply in replies] == [201, 200, 200]
        place = replies[2].request.post_data_json["ids"].index(7)
        (stored,) = client.table("items").inspect([7])["values"]
        assert replies[2].json()["values"][place] == pytest.approx(stored)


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
        with page.expect_response(f"{proxied}/readyz*") as tried:
            page.get_by_role("button", name="Execute").click()
        assert tried.value.json() == {"status": "ready"}
    assert strays == []
