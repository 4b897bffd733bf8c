"""Tables and their operations: arithmetic and state, with no HTTP, and no files but `disk/`'s.

Importing a kind's module registers the kind and its operations.
"""

from . import barrier, dense, geo, global_step, shared_operations, sparse, tensor

__all__ = ["barrier", "dense", "geo", "global_step", "shared_operations", "sparse", "tensor"]
