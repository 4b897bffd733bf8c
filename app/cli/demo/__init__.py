"""`paramserver demo`: two trainer processes train a recommender through a real server."""

from .command import demo

__all__ = ["demo"]
