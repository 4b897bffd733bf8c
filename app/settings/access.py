"""Where the server listens, and who may call it."""

import ipaddress
from pathlib import Path
from typing import Self

from pydantic import BaseModel, FilePath, SecretStr, model_validator

from paramserver.transport.tokens import read_token

from .flags import flag


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


class Access(BaseModel):
    host: str = flag("127.0.0.1", "The address to listen on.")
    port: int = flag(8000, "0 takes a free one. With --peers, its own there.", ge=0, le=65535)
    token: SecretStr | None = flag(None, "Require this bearer token.")
    token_file: FilePath | None = flag(None, "Read --token from this file.")
    read_token: SecretStr | None = flag(None, "A second token, for pulls and stats only.")
    read_token_file: FilePath | None = flag(None, "Read --read-token from this file.")
    insecure: bool = flag(False, "Listen beyond loopback without a token.")
    tls_cert: FilePath | None = flag(None, "Serve HTTPS with this PEM certificate chain.")
    tls_key: FilePath | None = flag(None, "Its private key, if that is in another file.")
    tls_ca: FilePath | None = flag(None, "Trust this CA when calling other servers.")

    @model_validator(mode="after")
    def _is_guarded(self) -> Self:
        self.token = given_token("--token", self.token, self.token_file)
        self.read_token = given_token("--read-token", self.read_token, self.read_token_file)
        if self.read_token is not None and self.token in (None, self.read_token):
            raise ValueError("--read-token needs a different --token, or it would guard nothing")
        if self.token is None and not is_loopback(self.host) and not self.insecure:
            raise ValueError(
                f"on {self.host}, whoever reaches the port would have full access; "
                "give --token or --token-file, or else --insecure"
            )
        if self.tls_key and not self.tls_cert:
            raise ValueError("--tls-key needs --tls-cert")
        return self

    @property
    def token_text(self) -> str:
        """For calling other servers. Empty if there is no token."""
        return self.token.get_secret_value() if self.token else ""


def given_token(name: str, given: SecretStr | None, file: Path | None) -> SecretStr | None:
    if given is not None and file is not None:
        raise ValueError(f"give either {name} or {name}-file")
    if file is not None:
        given = SecretStr(read_token(file, f"{name}-file"))
    if given is None:
        return None
    text = given.get_secret_value().strip()
    if not text or not text.isprintable():
        raise ValueError(f"{name} must be one line of text, and not empty")
    return SecretStr(text)
