"""The systems that can decide who is primary."""

from ...settings import Settings
from .base import Coordinator
from .directory import Directory
from .etcd import Etcd
from .kubernetes import Kubernetes


def open_coordinator(settings: Settings) -> Coordinator:
    """The one that --coordinator names, for this rank. Calls no one. Raises ValueError."""
    where = (settings.coordinator or "").strip()
    scheme, is_url, _ = where.partition("://")
    if scheme == "kubernetes":
        return Kubernetes(where, settings)
    if is_url and scheme in ("http", "https"):
        return Etcd(where, settings)
    if is_url or not where:
        raise ValueError(
            "give an etcd URL such as http://etcd:2379/my-job, kubernetes, or a directory"
        )
    return Directory(where, settings)
