"""Train a recommender on text keys, serve it from an int8 replica, and search it with FAISS.

python -m examples.two_towers purchases.csv.gz    # with the columns time, customer and stock_code

It suits the Online Retail data: Chen, D. (2015), UCI Machine Learning Repository, CC BY 4.0.
"""

import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor, wait
from datetime import datetime
from typing import Any

import faiss
import numpy as np
import pyarrow.parquet as pq
import torch
from torch import Tensor, nn

import paramserver as ps
from paramserver.torch import Embedding, Optimizer, load_dense

from .online_retail import purchases

DIM, BATCH, EPOCHS, TOP = 64, 512, 2, 20
TABLE: dict[str, Any] = {
    "dim": DIM,
    "optimizer": {"type": "rowwise_adagrad", "lr": 0.15},
    "initializer": {"type": "normal", "std": 0.05},
    "keep_keys": True,  # so that an export says which product each row is
}

Purchases = list[tuple[str, str]]  # of a customer and a product


class TwoTowers(nn.Module):
    """A customer's vector times a product's says how likely that purchase is."""

    def __init__(self, server: ps.Client) -> None:
        super().__init__()
        self.customer = nn.Sequential(Embedding(server.table("customers")), nn.Linear(DIM, DIM))
        self.product = Embedding(server.table("products"))

    def forward(self, batch: Purchases, sales: Counter[str]) -> Tensor:
        """The loss in telling each customer's product from the others in the batch."""
        customers, products = zip(*batch, strict=True)
        scores = self.customer(customers) @ self.product(products).T
        # A best seller is the wrong answer more often, which must not count against it.
        scores = scores - torch.tensor([sales[product] for product in products]).log()
        return nn.functional.cross_entropy(scores, torch.arange(len(batch)))


def split(path: str) -> tuple[Purchases, dict[str, set[str]]]:
    """The first nine tenths by time, and what the customers among them bought afterwards."""
    try:
        rows = [(datetime.fromisoformat(at), c, p) for c, p, at in purchases(path, "time")]
    except OSError as error:
        sys.exit(f"error: {error}")
    except ValueError as error:
        sys.exit(f"error: {path} must have times such as 2011-12-09 12:50. {error}")
    cut = sorted(rows)[len(rows) * 9 // 10][0] if rows else datetime.min
    past = [(customer, product) for at, customer, product in rows if at < cut]
    known, future = dict(past), defaultdict(set)
    for at, customer, product in rows:
        if at >= cut and customer in known:
            future[customer].add(product)
    if not future:
        sys.exit(f"error: {path} has no customer who comes back in its last tenth")
    print(f"{len(past)} purchases before {cut} train, and {len(future)} customers come back")
    return past, future


def train(model: TwoTowers, optimizer: Optimizer, past: Purchases, sales: Counter[str]) -> None:
    random = torch.Generator().manual_seed(0)
    for _ in range(EPOCHS):
        for numbers in torch.randperm(len(past), generator=random).split(BATCH):
            model([past[number] for number in numbers.tolist()], sales).backward()
            optimizer.step()
            optimizer.zero_grad()


def served(server: ps.Client) -> TwoTowers:
    """The model as a server has it now. It only reads, so that may be a replica."""
    model = TwoTowers(server)
    load_dense(model, server)
    return model.requires_grad_(False).eval()


def catch_up(replica: ps.Client) -> None:
    """Wait until the replica has all that was written before this call."""
    start = time.monotonic()
    while True:
        waited, lag = time.monotonic() - start, replica.info()["lag_seconds"]
        if lag is not None and lag < waited:
            return
        time.sleep(0.05)


def recommend(server: ps.Client, customers: list[str]) -> list[list[str]]:
    """Export the products into an index, and find the nearest ones to each customer."""
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/products.parquet"
        export = ["export", path, "--table", "products", "--url", server.url]
        subprocess.run([sys.executable, "-m", "paramserver.app", *export], check=True)
        products = pq.read_table(path).to_pydict()
    index = faiss.IndexFlatIP(DIM)
    index.add(np.array(products["values"], np.float32))
    _, nearest = index.search(served(server).customer(customers).numpy(), min(TOP, index.ntotal))
    return [[products["keys"][number] for number in numbers] for numbers in nearest]


def most_common(sales: Counter[str]) -> list[str]:
    return [product for product, _ in sales.most_common(TOP)]


def favourites(past: Purchases, customers: list[str]) -> list[list[str]]:
    """What each customer has bought most often: hard to beat where people buy the same again."""
    bought: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for customer, product in past:
        bought[customer][product] += 1
    return [most_common(bought[customer]) for customer in customers]


def report(name: str, offers: list[list[str]], future: dict[str, set[str]]) -> None:
    pairs = zip(future.values(), offers, strict=True)
    recall = np.mean([len(bought.intersection(own)) / len(bought) for bought, own in pairs])
    print(f"recall@{TOP}, {name}: {recall:.4f}")


def main(path: str) -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)  # The server and the replica share this machine.
    past, future = split(path)
    sales = Counter(product for _, product in past)
    sample = past[:: len(past) // BATCH + 1]
    with ps.local() as client, ps.local(follow=client.url, follow_dtype="int8") as replica:
        for name in ("customers", "products"):
            client.sparse_table(name, namespace=name, **TABLE)
        model = TwoTowers(client)
        optimizer = Optimizer(model, client, dense={"type": "adam", "lr": 1e-3})
        catch_up(replica)
        with ThreadPoolExecutor() as threads:
            training = threads.submit(train, model, optimizer, past, sales)
            while not training.done():
                loss, lag = served(replica)(sample, sales), replica.info()["lag_seconds"]
                print(f"training: the replica gives a loss of {loss:.3f}, and lags {lag:.2f} s")
                wait([training], timeout=1)
            training.result()
        catch_up(replica)
        report("float32", recommend(client, list(future)), future)
        report("int8", recommend(replica, list(future)), future)
    report("most popular", [most_common(sales)] * len(future), future)
    report("own favourites", favourites(past, list(future)), future)


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) == 2 else sys.exit(__doc__))
