from numpy.testing import assert_allclose

import paramserver as ps

from ..helpers import needs_module

torch = needs_module("torch")
example = needs_module("examples.ddp_amp")


def plain_twin(first_rows):
    """One process and one optimizer, on the mean of the ranks' losses."""
    model = example.make_model(torch.nn.Embedding.from_pretrained(first_rows, freeze=False))
    optimizer = torch.optim.SGD(model.parameters(), example.LR)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    for step, shares in enumerate(zip(*map(example.batches, range(example.RANKS)), strict=True)):
        with torch.autocast("cpu", torch.float16, cache_enabled=False):
            losses = [torch.nn.functional.mse_loss(model(ids), targets) for ids, targets in shares]
        if step == example.OVERFLOW_STEP:
            losses[example.OVERFLOW_RANK] = losses[example.OVERFLOW_RANK] * 1e38
        for loss in losses:
            scaler.scale(loss).backward()
        for parameter in model.parameters():
            parameter.grad /= example.RANKS
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return model.state_dict(), scaler.get_scale()


def test_an_overflow_on_one_rank_gives_plain_pytorchs_weights(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    ids = range(example.ITEMS)
    with ps.local() as client:
        table = client.sparse_table("items", **example.TABLE)
        expected, scale = plain_twin(torch.from_numpy(table.pull(ids)))
        results = example.launch(client.url)  # A deadlock raises, after the example's TIMEOUT.
        rows = client.table("items").pull(ids)
    assert [result["scale"] for result in results] == [scale] * 2 == [512] * 2
    assert_allclose(rows, expected.pop("0.weight"), atol=1e-5)
    for result in results:
        for name, weights in expected.items():
            assert_allclose(result["dense"][name], weights, atol=1e-5)
