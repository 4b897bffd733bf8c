"""Learn from a stream of purchases, while a reader keeps a copy of the products for serving.

python examples/online_retail.py purchases.csv.gz    # with the columns customer and stock_code

It suits the Online Retail data: Chen, D. (2015), UCI Machine Learning Repository, CC BY 4.0.
"""

import csv
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Any

import numpy as np
from xopen import xopen

import paramserver as ps

BATCH, BATCHES_A_SHRINK, DIM = 256, 100, 16
TABLE: dict[str, Any] = {
    "dim": DIM,
    "optimizer": {"type": "adagrad", "lr": 0.2, "initial_accumulator_value": 0.1},
    "initializer": {"type": "normal", "std": 0.1},
    "admission": {"type": "count", "threshold": 3},  # Rare keys never get a row,
    "eviction": {"max_unseen": 3},  # and those that go quiet lose theirs.
}


def purchases(path: str, *more: str) -> Iterator[tuple[str, ...]]:
    """Each purchase's customer and product, and then its cells in `more` columns."""
    columns = ["customer", "stock_code", *more]
    with xopen(path, "rt", threads=0, encoding="utf-8-sig", errors="backslashreplace") as file:
        rows = ([cell.strip() for cell in row] for row in csv.reader(file))
        header = [name.lower() for name in next(filter(any, rows), [])]
        if not set(columns) <= set(header):
            sys.exit(f"error: {path} must be UTF-8 CSV with the columns {columns}, not {header}")
        for row in filter(any, rows):
            if len(row) != len(header):
                sys.exit(f"error: {path} has a row that does not fit its header: {row}")
            customer, product, *rest = (row[header.index(name)] for name in columns)
            if customer and product:  # A guest's purchase says nothing about any customer.
                yield customer, product, *rest


def learn(client: ps.Client, path: str) -> None:
    """Rank each purchase above another recent one. Each batch is a test before it is a lesson."""
    customers, products = client.table("customers"), client.table("products")
    stream, random, wins = purchases(path), np.random.default_rng(0), []
    recent = np.empty(0, np.uint64)
    while rows := list(islice(stream, BATCH)):
        buyers, bought = (ps.hash_ids(column) for column in zip(*rows, strict=True))
        recent = np.append(recent[-20_000:], bought)
        pairs = np.stack([bought, random.choice(recent, len(bought))])
        tastes, (chosen, other) = customers.pull(buyers), products.pull(pairs)
        margins = (tastes * (chosen - other)).sum(axis=1, keepdims=True)
        wins.append(np.mean(np.sign(margins) + 1) / 2)
        slopes = (np.tanh(margins / 2) - 1) / 2  # of -log(sigmoid(margin))
        with client.batch() as batch:
            batch.push(customers, buyers, slopes * (chosen - other))
            batch.push(products, pairs, np.stack([slopes * tastes, -slopes * tastes]))
        if len(wins) % BATCHES_A_SHRINK == 0:
            customers.shrink()
            products.shrink()
    if not wins:
        sys.exit(f"error: {path} has no purchase with both a customer and a stock_code")
    print(f"AUC on the later half, before learning from it: {np.mean(wins[len(wins) // 2 :]):.3f}")


def follow(products: ps.SparseTable[Any], finished: threading.Event) -> dict[int, Any]:
    copy: dict[int, Any] = {}
    cursor, is_last, more = None, False, True
    while more or not is_last:
        if not more:
            is_last = finished.wait(0.2)
        ids, values, deleted, cursor, more = products.changes(cursor)
        for id_ in deleted.tolist():
            copy.pop(id_, None)
        copy.update(zip(ids.tolist(), values, strict=True))
    return copy


def main(path: str) -> None:
    with ps.local() as client, ThreadPoolExecutor() as threads:
        tables = [client.sparse_table(name, **TABLE) for name in ("customers", "products")]
        finished = threading.Event()
        reader = threads.submit(follow, tables[1], finished)
        try:
            learn(client, path)
        finally:
            finished.set()
        for table in tables:
            print(
                "{}: {rows} rows, {pending} waiting, {evicted} evicted".format(
                    table.name, **table.stats()
                )
            )
        copy = reader.result()
        rows = tables[1].pull(list(copy), training=False)
        current = sum(map(np.array_equal, rows, copy.values()))
        print(f"the reader has {len(copy)} products, and {current} are up to date")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) == 2 else sys.exit(__doc__))
