"""Tables and their operations: arithmetic and state, with no HTTP and no files.

Importing a kind's module registers the kind and its operations.
"""

from . import dense, sparse

__all__ = ["dense", "sparse"]
