"""httpx transports that move arrays between socket and numpy without copying them."""

from .awaiting import AsyncArrayTransport
from .blocking import ArrayTransport
from .connections import probing, tls_context
from .framing import Pieces

__all__ = ["ArrayTransport", "AsyncArrayTransport", "Pieces", "probing", "tls_context"]
