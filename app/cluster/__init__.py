"""Several servers as one: every call from one rank to another."""

from .service import ClusterService

__all__ = ["ClusterService"]
