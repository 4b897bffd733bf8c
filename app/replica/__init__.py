"""A read-only copy of another server's weights, which keeps itself up to date."""

from .service import ReplicaService

__all__ = ["ReplicaService"]
