"""The source that a replica follows."""

from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import BaseModel, FilePath, SecretStr, field_validator, model_validator
from pydantic_settings import NoDecode

from paramserver.transport.routes import address_of, urls_in

from .access import given_token
from .cluster import Cluster
from .flags import flag
from .storage import Storage


class Following(BaseModel):
    follow: str | None = flag(None, "Be a read-only replica of the server or cluster at this URL.")
    follow_tables: Annotated[list[str], NoDecode] = flag(
        [], "Only the tables that match, such as 'item*'. Put commas between patterns."
    )
    follow_dtype: Literal["float32", "bfloat16", "float16", "int8"] | None = flag(
        None, "Narrow sparse rows to this: bfloat16, float16 or int8."
    )
    follow_token: SecretStr | None = flag(None, "The source's token. Its read token will do.")
    follow_token_file: FilePath | None = flag(None, "Read --follow-token from this file.")

    @field_validator("follow")
    @classmethod
    def _is_a_url(cls, url: str | None) -> str | None:
        if url is None:
            return None
        if any("@" in urlsplit(each).netloc for each in urls_in(url)):  # All callers are shown it.
            raise ValueError("leave the password out of the URL, and give --follow-token")
        return address_of(url)

    @field_validator("follow_tables", mode="before")
    @classmethod
    def _are_patterns(cls, patterns: Any) -> Any:
        return patterns.replace(",", " ").split() if isinstance(patterns, str) else patterns

    @model_validator(mode="after")
    def _fits_a_replica(self) -> Self:
        given = [
            (name, f"--{name.rstrip('_').replace('_', '-')}")
            for name, field in type(self).model_fields.items()
            if name in self.model_fields_set and getattr(self, name) != field.default
        ]
        for name, option in given:
            if self.follow is None and name in Following.model_fields:
                raise ValueError(f"{option} needs --follow")
            if self.follow and name in Storage.model_fields | Cluster.model_fields:
                raise ValueError(
                    f"{option} does not go with --follow: a replica is one server, and keeps no "
                    f"files. Leave it out, and unset PARAMSERVER_{name.rstrip('_').upper()}"
                )
        self.follow_token = given_token("--follow-token", self.follow_token, self.follow_token_file)
        return self
