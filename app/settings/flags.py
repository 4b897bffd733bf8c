"""How a flag is declared."""

from typing import Annotated, Any

from pydantic import ByteSize, Field

Size = Annotated[ByteSize, Field(ge=1024)]


def flag(default: Any, help: str, **checks: Any) -> Any:
    return Field(default, description=help, validate_default=True, **checks)
