"""Sending requests, for the client and for servers that call each other. It is not public."""

from .awaiting import AsyncArrayTransport
from .blocking import ArrayTransport
from .connections import probing, tls_context

__all__ = ["ArrayTransport", "AsyncArrayTransport", "probing", "tls_context"]
