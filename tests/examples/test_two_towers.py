import re
from datetime import datetime, timedelta

import numpy as np
import pytest

from ..helpers import ROOT, shared
from .running import example, needs_installed

REAL = "data/online-retail/purchases.csv.gz"


def run(path):
    """Each recall by its name, and the losses that the replica gave during training."""
    needs_installed("torch", "faiss")
    print(output := example("-m", "examples.two_towers", path))
    recall = {name: float(value) for name, value in re.findall(r"recall@20, (.+): (\S+)", output)}
    return recall, [float(loss) for loss in re.findall(r"gives a loss of (\S+),", output)]


@pytest.mark.skipif(
    (ROOT.parent / "shared" / REAL).exists(), reason="the real data is used instead"
)
def test_two_towers_on_made_up_purchases(tmp_path):
    """Each customer buys from one of ten ranges of twenty products.

    In the last tenth, every other customer turns to a new product, which no honest model can offer.
    """
    random, start, lines = np.random.default_rng(0), datetime(2024, 1, 1), []
    for minute in range(20_000):
        customer = minute % 100
        is_new = minute >= 18_000 and customer % 2
        product = "new" if is_new else f"é{customer // 10}-{random.integers(20)}"
        lines.append(f"{start + timedelta(minutes=minute)},{customer},{product}\n")
    path = tmp_path / "purchases.csv"
    path.write_text("".join(["time,customer,stock_code\n", *reversed(lines)]), "utf-8")
    recall, losses = run(path)
    assert recall["float32"] == recall["int8"] == recall["own favourites"] == 0.5
    assert recall["most popular"] == pytest.approx(0.05, abs=0.02)
    assert losses


def test_two_towers_on_online_retail():
    recall, losses = run(shared(REAL))
    assert recall["most popular"] == 0.056
    assert 0.2 < recall["float32"] < 0.25
    assert recall["int8"] == pytest.approx(recall["float32"], rel=0.02)
    assert losses[-1] < losses[0]
