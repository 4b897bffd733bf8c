"""Empties a server between examples."""

# A table cannot be dropped while another names it, and a global step may name a barrier.
LAST = {"global_step": 1, "barrier": 2}


def drop_tables(client):
    for table in sorted(client.tables(), key=lambda table: LAST.get(table.config["kind"], 0)):
        table.drop()
