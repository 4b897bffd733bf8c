"""Records in etcd, through the JSON gateway of its v3 API."""

import re
import shlex
import ssl
from base64 import b64decode, b64encode
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any
from urllib.parse import unquote

import httpx

from ...settings import Settings
from .base import Stored, Unreachable
from .calls import Caller, answered_by

_HOST = r"(?:[\w.-]+|\[[0-9a-fA-F:.]+\])(?::[0-9]{1,5})?"
_URL = re.compile(rf"(https?)://(?:([^/]*)@)?({_HOST}(?:,{_HOST})*)(/[^?#@,\s]*)?", re.ASCII)
_PORT = 2379


class Etcd:
    def __init__(self, url: str, settings: Settings) -> None:
        # No message repeats the URL, which may hold a password.
        if not (match := _URL.fullmatch(url)):
            raise ValueError(
                "write etcd's URL like http://etcd:2379/my-job, or in full like "
                "https://user:password@a:2379,b:2379/my-job with the password percent-encoded"
            )
        scheme, login, hosts, path = match.groups("")
        if not (prefix := unquote(path).strip("/")):
            raise ValueError("end etcd's URL with this job's own prefix: http://etcd:2379/my-job")
        self._members = deque(_member(scheme, host) for host in hosts.split(","))
        user, _, password = map(unquote, login.partition(":"))
        if login and not (user and password):
            raise ValueError("give etcd both a user and a password, as user:password@host")
        self._login = {"name": user, "password": password} if login else None
        self._token: str | None = None
        key = f"/{prefix}/rank-{settings.given_rank}"
        self._key = b64encode(key.encode()).decode()
        flags = [f"--endpoints={','.join(self._members)}", *([f"--user={user}"] if login else [])]
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if scheme == "https":
            tls = _tls(settings)
            files = {"cacert": settings.tls_ca, "cert": settings.tls_cert}
            files["key"] = settings.tls_key or settings.tls_cert
            flags += [f"--{name}={file}" for name, file in files.items() if file]
        self.how_to_forget = shlex.join(["etcdctl", *flags, "del", key])
        self._caller = Caller(tls)

    async def read(self) -> Stored:
        async with self._asking():
            # A range is linearizable unless it asks not to be.
            reply = await self._call("kv/range", {"key": self._key})
            if not reply.get("kvs"):
                return Stored(None, "0:")
            (found,) = reply["kvs"]
            value = found.get("value", "")
            # An etcd that has lost its data gives out the same revisions again.
            return Stored(b64decode(value).decode(), f"{found['mod_revision']}:{value}")

    async def swap(self, version: str, text: str) -> bool:
        revision, _, value = version.partition(":")
        same = [{"target": "MOD", "mod_revision": revision}]
        if value:
            same.append({"target": "VALUE", "value": value})
        put = {"key": self._key, "value": b64encode(text.encode()).decode()}
        transaction = {
            "compare": [{"key": self._key, "result": "EQUAL", **each} for each in same],
            "success": [{"request_put": put}],
        }
        async with self._asking():
            return (await self._call("kv/txn", transaction)).get("succeeded") is True

    async def close(self) -> None:
        await self._caller.close()

    @asynccontextmanager
    async def _asking(self) -> AsyncIterator[None]:
        first = self._members[0]
        try:
            async with answered_by(f"etcd at {', '.join(sorted(self._members))}"):
                yield
        except Unreachable:
            self._move_on_from(first)
            raise

    def _move_on_from(self, member: str) -> None:
        if self._members[0] == member:  # Another call may have done it.
            self._members.rotate(-1)

    async def _call(self, action: str, body: object) -> dict[str, Any]:
        *others, last = self._members
        for member in others:
            try:
                return await self._call_member(member, action, body)
            except httpx.ConnectError:  # Nothing was sent, so even a swap may go to the next.
                self._move_on_from(member)
        return await self._call_member(last, action, body)

    async def _call_member(self, member: str, action: str, body: object) -> dict[str, Any]:
        for _ in range(2):
            if self._login and self._token is None:
                reply = await self._caller.call(
                    "POST", f"{member}/v3/auth/authenticate", {}, self._login
                )
                if reply.status != 200:
                    raise reply.refusal()
                self._token = reply.body["token"]
            headers = {"authorization": self._token} if self._token else {}
            reply = await self._caller.call("POST", f"{member}/v3/{action}", headers, body)
            if reply.status != 200:
                self._token = None  # It may have expired, or be older than a change of roles.
            if reply.status != 401:
                break
        # Without the header, any server's `{}` would say that there is no record.
        if reply.status != 200 or "header" not in reply.body:
            raise reply.refusal()
        return reply.body


def _member(scheme: str, host: str) -> str:
    port = re.search(r":([0-9]+)$", host)
    if port and not 0 < int(port[1]) < 65_536:
        raise ValueError("etcd's port must be from 1 to 65535")
    url = f"{scheme}://{host}" + ("" if port else f":{_PORT}")
    try:
        httpx.URL(url)
    except httpx.InvalidURL:
        raise ValueError(f"{host} is no host name or address") from None
    return url


def _tls(settings: Settings) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=settings.tls_ca)
        if settings.tls_cert:  # Shown only to an etcd that asks for one.
            context.load_cert_chain(settings.tls_cert, settings.tls_key, password="")
    except OSError as error:
        raise ValueError(f"cannot use --tls-ca and --tls-cert to call etcd: {error}") from None
    return context
