"""A refused certificate is named at once, with its cause and a remedy that works."""

import asyncio
import re
import shlex
import ssl
import subprocess
import sys
from datetime import UTC, datetime

import httpx
import pytest
import trustme

import paramserver as ps
from paramserver.transport import ArrayTransport

from ..helpers import SUM, Cluster, Server, needs_program


def issued(folder, name, **options):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    certificate = authority.issue_cert(name, **options)
    certificate.private_key_and_cert_chain_pem.write_to_path(folder / "cert.pem")
    return folder / "cert.pem", folder / "ca.pem"


@pytest.mark.parametrize(
    ("name", "options", "is_trusted", "words"),
    [
        ("127.0.0.1", {}, False, r"local issuer.*PARAMSERVER_CA"),
        ("other.example", {}, True, r"mismatch.*subjectAltName"),
        ("127.0.0.1", {"not_after": datetime(2020, 1, 1, tzinfo=UTC)}, True, r"expired.*renew"),
    ],
)
def test_each_client_names_the_fault_after_one_attempt(tmp_path, name, options, is_trusted, words):
    class Counting(ArrayTransport):
        def exchange(self, request):
            attempts.append(request)
            return super().exchange(request)

    async def awaited():
        async with ps.AsyncClient(server.url, ca=ca) as client:
            await client.info()

    attempts, (certificate, ca) = [], issued(tmp_path, name, **options)
    ca = ca if is_trusted else None
    with Server(tls_cert=certificate) as server:
        stock = httpx.HTTPTransport(verify=ssl.create_default_context(cafile=ca))
        for call in (
            ps.Client(server.url, transport=Counting(ca)).info,
            ps.Client(server.url, transport=stock).info,
            lambda: asyncio.run(awaited()),
        ):
            with pytest.raises(ps.CertificateError, match=words) as raised:
                call()
            assert "running" not in str(raised.value)
    assert len(attempts) == 1


def test_a_ca_without_key_usage(tmp_path, monkeypatch):
    def openssl(arguments):
        command = [needs_program("openssl"), *shlex.split(arguments)]
        subprocess.run(command, check=True, capture_output=True, cwd=tmp_path)

    def as_python_3_13(**options):
        context = lenient(**options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    # The recipe of most tutorials.
    new_key = "-newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes"
    openssl(f"req -x509 {new_key} -subj /CN=ours -keyout ca.key -out ca.pem")
    openssl(f"req {new_key} -subj /CN=server -keyout key.pem -out request.pem")
    (tmp_path / "names").write_text("subjectAltName=IP:127.0.0.1\nauthorityKeyIdentifier=keyid")
    openssl("x509 -req -in request.pem -CA ca.pem -CAkey ca.key -extfile names -out cert.pem")
    if sys.version_info < (3, 13):
        lenient = ssl.create_default_context
        monkeypatch.setattr(ssl, "create_default_context", as_python_3_13)

    with Server(tls_cert=tmp_path / "cert.pem", tls_key=tmp_path / "key.pem") as server:
        with pytest.raises(ps.CertificateError, match=r"3\.13.*keyUsage") as raised:
            ps.Client(server.url, ca=tmp_path / "ca.pem").info()
        remedy = re.search(r"`openssl (.*)`", str(raised.value))[1]
        openssl(f"{remedy} -subj /CN=ours -key ca.key -out ca.pem")
        with ps.Client(server.url, ca=tmp_path / "ca.pem") as client:
            assert client.tables() == []


def test_a_server_says_why_it_does_not_trust_another(tmp_path):
    certificate, ca = issued(tmp_path, "127.0.0.1")
    with (
        Cluster(2, tls_cert=certificate) as cluster,
        ps.Client(cluster.urls[0], ca=ca, timeout=3) as client,
        pytest.raises(ps.Unavailable, match=r"certificate verify failed.*--tls-ca"),
    ):
        client.dense_table("w", size=2, optimizer=SUM)


def test_one_server_of_a_cluster_with_a_wrong_certificate(tmp_path):
    certificate, ca = issued(tmp_path, "127.0.0.1")
    cluster = Cluster(2, tls_cert=certificate, tls_ca=ca)
    with cluster, ps.Client(cluster.urls[0], ca=ca) as client:
        table = client.sparse_table("rows", dim=2, optimizer=SUM)
        issued(tmp_path, "other.example")
        cluster[1].restart()
        with pytest.raises(ps.CertificateError):
            table.pull(range(100))
