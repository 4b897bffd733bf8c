"""Several servers as one. This is the only part of the server that calls other servers."""

from .service import ClusterService

__all__ = ["ClusterService"]
