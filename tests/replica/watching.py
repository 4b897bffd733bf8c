import time

import paramserver as ps

from ..helpers import until


def rows(table):
    pages = [table.scan()]
    while pages[-1].cursor is not None:
        pages.append(table.scan(pages[-1].cursor))
    return {
        int(id_): row.tobytes() for p in pages for id_, row in zip(p.ids, p.values, strict=True)
    }


def weights(client):
    """Every followed table's weights, in a form that compares bit for bit."""
    found = {}
    for table in client.tables():
        if isinstance(table, ps.SparseTable):
            found[table.name] = rows(table)
        elif isinstance(table, ps.DenseTable):
            found[table.name] = table.pull().tobytes()
    return found


def catch_up(replica):
    """Wait until the lag says that the replica has all that was written before this call."""
    start = time.monotonic()

    def has_all():
        asked = time.monotonic()
        return asked - replica.info()["lag_seconds"] > start

    until(has_all)


def assert_follows(replica, source):
    catch_up(replica)
    ours, theirs = weights(replica), weights(source)
    differing = [name for name in ours | theirs if ours.get(name) != theirs.get(name)]
    assert not differing, differing
