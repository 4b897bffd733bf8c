"""Whether an idle connection can carry another request."""

import select


def has_input(descriptor: int) -> bool:
    """On an idle connection that means stray bytes or a hang-up, so it must not be used again."""
    if descriptor < 0:  # closed already, as when the interpreter exits
        return True
    if not hasattr(select, "poll"):
        return bool(select.select([descriptor], [], [], 0)[0])
    poll = select.poll()
    poll.register(descriptor, select.POLLIN)
    return bool(poll.poll(0))
