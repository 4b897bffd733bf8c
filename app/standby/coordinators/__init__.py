"""The systems that can decide who is primary."""

from ...settings import Settings
from .base import Coordinator


def open_coordinator(settings: Settings) -> Coordinator:
    raise NotImplementedError
