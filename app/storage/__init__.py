"""Files: the log, snapshots, checkpoints, imports and exports. docs/formats.md describes them."""

FORMAT = 2


class Damaged(Exception):
    """A file cannot be used. The message starts with its name."""
