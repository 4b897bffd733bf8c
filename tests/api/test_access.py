"""Tokens, TLS, and who may call a server that has no token."""

import asyncio
import re
import socket

import httpx
import pytest
import trustme

import paramserver as ps
from paramserver.app.settings import Settings
from paramserver.app.tables.operation import OPERATIONS
from paramserver.protocol.layout import Layout

from ..helpers import BINARY, SUM, ZEROS, Cluster, document, refused, run

FULL, READ = "full-sésame", "read-sesame"
OPEN = {"/", "/healthz", "/readyz", "/docs", "/openapi.json"}
READS = {
    "prefetch",
    "pull_dense",
    "pull_sparse",
    "pull_geo_param",
    "scan",
    "changes",
    "inspect",
    "recv",
    "activity",
}
ACTIONS = "parts rehearse whole describe ping checkpoint pause resume save verify check_load load"


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    """Two servers with both tokens, under TLS with a CA of their own."""
    folder, authority = tmp_path_factory.mktemp("secrets"), trustme.CA()
    certificate = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(ca := folder / "ca.pem")
    certificate.cert_chain_pems[0].write_to_path(folder / "cert.pem")
    certificate.private_key_pem.write_to_path(folder / "key.pem")
    (folder / "read").write_text(f"\ufeff{READ}\r\n")
    tls = {"tls_cert": folder / "cert.pem", "tls_key": folder / "key.pem", "tls_ca": ca}
    with ps.local(servers=2, token=FULL, read_token_file=folder / "read", **tls) as client:
        table = client.sparse_table("rows", dim=64, optimizer=SUM, initializer=ZEROS)
        table.push(range(20_000), [[1] * 64] * 20_000)
        yield client, ca


@pytest.fixture
def secure(guarded):
    client, ca = guarded
    with httpx.Client(
        base_url=client.url, verify=ps.transport.tls_context(ca), trust_env=False
    ) as http:
        yield http


def bearer(token):
    return {"authorization": f"Bearer {token}".encode()}


def every_route(client, http):
    paths, layout = http.get("/openapi.json").json()["paths"], Layout(client.info()["peers"])
    listed = [(method, path.replace("{name}", "rows")) for path in paths for method in paths[path]]
    unlisted = [("post", layout.path(0, action)) for action in ACTIONS.split()]
    return [*listed, *unlisted, ("get", "/nowhere"), ("post", "/v1/tables/rows/nothing")]


def test_every_route_refuses_a_missing_or_wrong_token(guarded, secure):
    routes = every_route(guarded[0], secure)
    assert len(routes) > len(OPERATIONS) + 20
    wrong = [
        {},
        {"authorization": "Bearer"},
        bearer(FULL[:-1]),
        bearer(f"{FULL}x"),
        {"authorization": f"Basic {READ}"},
    ]
    for method, path in routes:
        for headers in wrong:
            reply = secure.request(method, path, headers=headers)
            if path in OPEN:
                assert reply.status_code == 200
            else:
                refused(reply, 401, "unauthorized")


def test_every_write_refuses_the_read_token(guarded, secure):
    client = guarded[0]
    before, parts = client.describe(), Layout(client.info()["peers"]).path(0, "parts")
    for method, path in every_route(client, secure):
        reply = secure.request(method, path, headers=bearer(READ))
        is_read = method == "get" and path != "/v1/digests"  # which pauses writes for a cut
        if is_read or path.rpartition("/")[2] in {*READS, "batch", "parts"}:
            assert reply.status_code not in (401, 403), path
        else:
            refused(reply, 403, "read_only")
    pull = {"table": "rows", "op": "pull_sparse", "ids": []}
    for op, operation in OPERATIONS.items():
        entry = {"table": "rows", "op": op, **operation.example}
        replies = [
            secure.post(parts, content=document({}, ops=[entry]), headers=bearer(READ) | BINARY)
        ]
        if operation.batchable:
            replies.append(
                secure.post("/v1/batch", json={"ops": [pull, entry]}, headers=bearer(READ))
            )
        assert {reply.status_code == 403 for reply in replies} == {op not in READS}, op
    drop = document({}, ops=[{"table": "rows", "op": "drop", "name": "rows"}])
    refused(secure.post(parts, content=drop, headers=bearer(READ) | BINARY), 403, "read_only")
    assert client.describe() == before


def test_a_token_is_checked_before_the_body_is_sent(guarded):
    client, ca = guarded
    with (
        socket.create_connection(("127.0.0.1", httpx.URL(client.url).port), 10) as plain,
        ps.transport.tls_context(ca).wrap_socket(plain, server_hostname="127.0.0.1") as connection,
    ):
        head = "POST /v1/tables/rows/push_sparse HTTP/1.1\r\nhost: x\r\ncontent-length: 9999\r\n"
        connection.sendall(f"{head}authorization: Bearer {READ}\r\n\r\n".encode())
        assert connection.recv(100).startswith(b"HTTP/1.1 403")


@pytest.mark.parametrize("direct", [True, False])
def test_a_reader_over_tls(guarded, direct, tmp_path, monkeypatch):
    client, ca = guarded
    (tmp_path / "token").write_text(f"{READ}\n")
    monkeypatch.setenv("PARAMSERVER_TOKEN_FILE", str(tmp_path / "token"))
    monkeypatch.setenv("PARAMSERVER_CA", str(ca))

    async def total():
        async with ps.AsyncClient(client.url, direct=direct) as reader:
            return (await (await reader.table("rows")).pull(range(20_000))).sum()

    assert asyncio.run(total()) == 20_000 * 64
    with ps.Client(client.url, direct=direct) as reader:
        assert reader.table("rows").pull(range(20_000)).sum() == 20_000 * 64
        with pytest.raises(ps.Unauthorized, match="pulls and stats"):
            reader.table("rows").delete([1])


def test_tls_connections_to_a_server_that_restarts_are_replaced(guarded, tmp_path):
    async def train(cluster):
        async with ps.AsyncClient(cluster.urls[0], direct=False, ca=ca) as client:
            table = await client.dense_table("w", size=2, optimizer=SUM)
            for server in cluster.servers:  # the one that it calls, then the one that that calls
                await asyncio.to_thread(server.restart)
                await table.push([1, 2])
            return (await table.pull()).tolist()

    _, ca = guarded
    tls = {"tls_cert": ca.with_name("cert.pem"), "tls_key": ca.with_name("key.pem"), "tls_ca": ca}
    with Cluster(2, tmp_path, **tls) as cluster:
        assert asyncio.run(train(cluster)) == [2, 4]


def test_an_unknown_authority_is_not_trusted(guarded, tmp_path):
    with pytest.raises(ps.Unavailable, match=r"certificate verify failed.*PARAMSERVER_CA"):
        ps.Client(guarded[0].url, token=FULL).info()
    with pytest.raises(ps.InvalidInput, match=r"absent\.pem"):
        ps.Client(guarded[0].url, ca=tmp_path / "absent.pem").info()


@pytest.mark.parametrize(
    "headers",
    [
        {"host": "rebound.example"},
        {"origin": "http://page.example"},
        {"origin": "null"},
        {"sec-fetch-site": "cross-site"},
    ],
)
def test_a_tokenless_server_refuses_what_a_page_would_send(http, url, headers):
    refused(http.get("/v1/tables", headers=headers), 403, "foreign_origin")
    refused(http.get("/metrics", headers=headers), 403, "foreign_origin")
    assert http.get("/v1/tables", headers={"origin": url}).status_code == 200


@pytest.mark.parametrize(
    ("flags", "mention"),
    [
        ({"host": "0.0.0.0"}, "--insecure"),
        ({"host": "::"}, "--insecure"),
        ({"host": ""}, "--insecure"),
        ({"read_token": "hunter2"}, "different --token"),
        ({"token": "hunter2", "read_token": "hunter2"}, "different --token"),
        ({"token": " "}, "not empty"),
        ({"token": "hunter2\nhunter3"}, "one line"),
        ({"token": "hunter2", "token_file": __file__}, "either"),
        ({"tls_key": __file__}, "--tls-cert"),
    ],
)
def test_unsafe_settings_are_refused_without_showing_a_token(flags, mention):
    with pytest.raises(ValueError, match=re.escape(mention)) as raised:
        Settings(**flags)
    assert "hunter" not in str(raised.value)


def test_insecure_is_a_choice_and_a_bad_certificate_is_named():
    assert Settings(host="0.0.0.0", insecure=True).token is None
    done = run("serve", "--port=0", "--tls-cert", __file__)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "--tls-cert" in done.stderr
