"""Files: the log, snapshots and checkpoints. docs/formats.md describes them."""

FORMAT = 2


class Damaged(Exception):
    """A file cannot be used. The message starts with its name."""
