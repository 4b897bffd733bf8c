import json
import re
import subprocess

import numpy as np
import pytest

import paramserver as ps
from examples.online_retail import purchases

from ..helpers import ROOT, needs_module, needs_program, shared
from .running import example


def aucs(output):
    return [float(figure) for figure in re.findall(r"test AUC (\S+)", output)]


def criteo_lines(count):
    """Made-up clicks that follow the first hash, with blanks."""
    random = np.random.default_rng(0)
    for hashes in random.integers(0, 20, (count, 26)):
        label = hashes[0] % 2 if random.random() < 0.9 else random.integers(2)
        cells = [*map(str, random.integers(-2, 50, 13)), *(f"{each:08x}" for each in hashes)]
        for blank in random.integers(0, 39, 3):
            cells[blank] = ""
        yield "\t".join([str(label), *cells]) + "\n"


def test_deepfm_trains_async_and_resumes_sync_with_three_trainers_and_then_one(torch, tmp_path):
    (data := tmp_path / "train.txt").write_text("".join(criteo_lines(3000)))
    saved = tmp_path / "saved"
    command = ["-m", "examples.deepfm", data, "--checkpoint-dir", saved, "--batch-size=64"]
    (first,) = aucs(example(*command, "--epochs=1", "--mode=async", "--trainers=2"))
    loaded, second = aucs(example(*command, "--epochs=2", "--mode=sync", "--trainers=3"))
    assert loaded == first
    loaded, third = aucs(example(*command, "--epochs=3", "--mode=sync", "--trainers=1"))
    assert loaded == second
    assert third > 0.8

    # Of the 2400 examples, a round takes 64 for each trainer, so none stepped alone.
    rounds = []
    with ps.local(checkpoint_dir=saved) as client:
        for epoch in (2, 3):
            client.load_checkpoint(f"epoch-{epoch}")
            rounds.append(client.table("trainers").stats()["round"])
        rows = [client.table(f"field{n}").stats()["rows"] for n in range(26)]
    assert rows == [21] * 26  # Each field has 20 hashes, and the blank.
    assert rounds == [13, 13 + 38]


def test_files_as_pandas_saves_them(torch, tmp_path):
    read, lines = needs_module("examples.deepfm.data").read, list(criteo_lines(5))
    (tmp_path / "clean").write_text("".join(lines))
    saved = [re.sub(r"\t(-?\d\d?)(?=\t)", r"\t\1.0", line) for line in lines]
    (tmp_path / "saved").write_text("\ufeff" + "".join(saved), newline="\r\n")
    assert saved != lines
    assert all(map(torch.equal, read(tmp_path / "saved")[0], read(tmp_path / "clean")[0]))
    (tmp_path / "guests").write_text("stock_code,customer\nA,1\nB,\n,\n")
    assert list(purchases(tmp_path / "guests")) == [("1", "A")]


def counted_auc(scores, labels):
    """By comparing every pair, unlike the example's own."""
    negatives, positives = scores[labels == 0], scores[labels == 1]
    wins = sum(
        (part[:, None] > negatives).sum() + (part[:, None] == negatives).sum() / 2
        for part in positives.split(1000)
    )
    return float(wins / (len(negatives) * len(positives)))


@pytest.fixture(scope="module")
def without_a_server():
    """The AUC on MovieTweetings of the same DeepFM in plain PyTorch, and of logistic regression."""
    torch, folder = needs_module("torch"), shared("data/movietweetings")
    from benchmarks.plain_deepfm import PlainTrainer
    from examples.deepfm.data import read

    parts = read(folder)
    known = torch.cat([part[column].reshape(-1) for part in parts for column in (0, 1)])
    known = known.unique().numpy().view(np.uint64)
    known.sort()  # so that the id that fills up bags is row 0

    def rows(ids):
        return torch.from_numpy(np.searchsorted(known, ids.numpy().view(np.uint64)))

    training, test = (part._replace(ids=rows(part.ids), bags=rows(part.bags)) for part in parts)
    torch.manual_seed(0)
    trainer = PlainTrainer([len(known)] * 3, training, [64, 64])
    for _ in range(2):
        for which in torch.randperm(len(training.labels)).split(512):
            trainer.step(training.take(which))

    weights = torch.zeros(len(known), requires_grad=True)
    bias = torch.zeros(1, requires_grad=True)

    def logits(part):
        return weights[part.ids].sum(1) + (weights[part.bags] * (part.bags > 0)).sum(1) + bias

    def loss():
        solver.zero_grad()
        fit = torch.nn.functional.binary_cross_entropy_with_logits
        total = fit(logits(training), training.labels, reduction="sum") + weights.square().sum() / 2
        total.backward()
        return total

    solver = torch.optim.LBFGS([weights, bias], max_iter=80, line_search_fn="strong_wolfe")
    solver.step(loss)
    with torch.no_grad():
        return [counted_auc(each(test), test.labels) for each in (trainer.model, logits)]


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_deepfm_on_movietweetings_matches_plain_pytorch(without_a_server, mode):
    plain, logistic = without_a_server
    found = aucs(example("-m", "examples.deepfm", shared("data/movietweetings"), "--mode", mode))[
        -1
    ]
    print(f"{mode}: {found:.4f}, plain PyTorch: {plain:.4f}, logistic regression: {logistic:.4f}")
    assert abs(found - plain) <= 0.01
    assert found >= logistic - 0.02


def check_online_learning(path, least_auc):
    output = example("examples/online_retail.py", path)
    assert float(re.search(r"from it: (\S+)", output)[1]) > least_auc
    rows, waiting, evicted = map(
        int, re.search(r"products: (\d+) rows, (\d+) waiting, (\d+)", output).groups()
    )
    assert min(rows, waiting, evicted) > 0
    assert f"the reader has {rows} products, and {rows} are up to date" in output


def test_online_learning_on_made_up_purchases(tmp_path):
    random = np.random.default_rng(0)
    customers = random.integers(0, 200, 80_000)
    products = [f"P{customer % 5}-{random.integers(10)}" for customer in customers]
    products[:3], products[-1] = ["discontinued"] * 3, "rare"
    lines = [
        f"{customer},{product}\n" for customer, product in zip(customers, products, strict=True)
    ]
    (path := tmp_path / "purchases.csv").write_text("".join(["customer,stock_code\n", *lines]))
    check_online_learning(path, 0.85)


def test_online_learning_on_online_retail():
    check_online_learning(shared("data/online-retail/purchases.csv.gz"), 0.55)


def test_logistic_regression_with_curl_and_jq(client, url):
    needs_program("jq"), needs_program("curl")
    output = subprocess.check_output(["sh", ROOT / "examples" / "logistic_regression.sh", url])
    words = [[1, 7], [2, 8], [3, 1], [2, 9, 3], [4, 7], [5, 8], [6, 4], [9, 5], [1, 2], [4, 5]]
    features = np.array([[word in (0, *bag) for word in range(10)] for bag in words], float)
    weights, squares = np.zeros(10), np.zeros(10)
    for _ in range(20):
        grads = (1 / (1 + np.exp(-features[:8] @ weights)) - np.repeat([1, 0], 4)) @ features[:8]
        squares += grads**2
        weights -= grads / (np.sqrt(squares) + 1e-10)
    spam, sound = json.loads(output.splitlines()[-1])
    assert spam > 0.9
    assert sound < 0.1
    learned = client.table("spam").pull(range(1, 7))[:, 0]
    assert learned == pytest.approx(weights[1:7], abs=1e-3)
