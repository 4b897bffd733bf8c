class Failure(Exception):
    """Ends a command with this message and no traceback."""
