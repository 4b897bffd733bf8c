"""Files that PaddlePaddle 2.6.2 wrote, and made-up ones.

No real sample of the older `.txt` and `.meta` layout was to hand: its fixtures follow a
description of Paddle's source.
"""

import gzip
import json

import numpy as np
import pytest
from numpy.testing import assert_allclose

import paramserver as ps

from ..helpers import run, shared


@pytest.fixture
def imported(client, url, name):
    def import_paddle(folder, dim, rule, *more):
        arguments = ["--url", url, "--table", name, "--dim", dim, "--rule", rule, *more]
        result = run("import-paddle", folder, *arguments)
        assert "Traceback" not in result.stderr
        if result.returncode == 0:
            return client.table(name), result.stdout
        with pytest.raises(ps.NotFound):
            client.table(name)
        return None, result.stderr

    return import_paddle


@pytest.mark.parametrize("folder", ["mode0/000", "mode1"])
@pytest.mark.parametrize("case", ["sgd", "adagrad", "std_adagrad", "adam", "ctr_adagrad"])
def test_real_files_give_what_paddle_pulled_and_then_its_next_step(imported, case, folder):
    saved = shared(f"paddle/saved/{case}")
    pulled, is_ctr = json.loads((saved / "pulled.json").read_text()), case == "ctr_adagrad"
    weights = np.s_[:, 2:] if is_ctr else np.s_[:]
    rule = case.removeprefix("ctr_")
    table, said = imported(saved / folder, 6 if is_ctr else 8, rule, "--lr", 0.05)
    ids = list(map(int, pulled["ids"]))
    assert table.stats()["rows"] == 50
    assert_allclose(table.pull(ids), np.array(pulled["values"])[weights], rtol=0, atol=1e-6)

    # Paddle's trainer multiplies gradients by the batch size.
    step = pulled["step_after_save"]
    table.push(ids, 50 * np.array(step["loss_gradient"])[:, : table.dim])
    exact = np.s_[:, 1:] if case == "adam" else np.s_[:]
    after = np.array(step["values_after"])[weights]
    assert_allclose(table.pull(ids)[exact], after[exact], rtol=0, atol=2e-6)
    assert ("not quite the same" in said) == (case == "adam")


def write(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        content = text.encode()
        (folder / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    return folder


ROW = "0 0 0.4 4 0 0.5 6 -1 2 3"  # dim 3, adagrad


def test_several_servers_empty_shards_and_rows_with_one_weight(imported, tmp_path):
    files = {
        "part-000-00000.gz": f"18446744073709551615 {ROW}\n",
        "part-000-00001": "",
        "part-001-00002": f"\ufeff1 {ROW}\r\n\r\n2 0 0 0 1 0 0.25 7",
    }
    write(tmp_path / "001", {"part-000.gz": "0.5\n"})
    table, _ = imported(write(tmp_path / "000", files).parent, 3, "adagrad")
    rows = table.inspect([-1, 1, 2])
    assert rows["values"].tolist() == [[0.5, -1, 2], [0.5, -1, 2], [0.25, 0, 0]]
    assert np.hstack([rows["state_first_g2sum"], rows["state_g2sum"]]).tolist() == [
        [6, 3],
        [6, 3],
        [7, 0],
    ]


@pytest.mark.parametrize(
    ("text", "dim", "rule", "mention"),
    [
        (f"1 {ROW}\n", 4, "adagrad", "line 1: it has 10 numbers"),
        (f"1 {ROW}\n", 3, "sgd", "would fit --dim 5 --rule sgd or --dim 3 --rule adagrad"),
        ("1 0 0 0.4 4 0 0.5 0.5\n", 8, "adagrad", "line 1: with this --rule"),
        (f"1 {ROW}\n2 0 0 0 1 0 0.5 -6 1 2 3\n", 3, "adagrad", "line 2: this cannot be"),
        (f"1 {ROW}\n2 {ROW[:-1]}nan\n", 3, "adagrad", "line 2: a number is not finite"),
        (f"1 {ROW}\n2 {ROW[:-1]}x\n", 3, "adagrad", "line 2"),
        (f"1 {ROW}\n1e3 {ROW}\n", 3, "adagrad", "line 2: '1e3'"),
        (f"1 {ROW}\n2 {ROW[:-3]}", 3, "adagrad", "line 2 has no line end"),
    ],
)
def test_a_line_that_does_not_fit_is_named(imported, tmp_path, text, dim, rule, mention):
    table, said = imported(write(tmp_path, {"part-000-00000": text}), dim, rule)
    assert table is None
    assert "part-000-00000" in said
    assert mention in said


def test_folders_that_are_not_one_whole_table(imported, tmp_path):
    assert "no sparse table" in imported(tmp_path, 3, "adagrad")[1]
    write(tmp_path / "000", {"part-000-00000": "", "part-000-00002": ""})
    assert "shard 1" in imported(tmp_path, 3, "adagrad")[1]
    write(tmp_path / "002", {"part-000-00000": ""})
    assert "several tables" in imported(tmp_path, 3, "adagrad")[1]


def older(folder, names, dims, *blocks, count=None):
    files = {}
    for server, lines in enumerate(blocks):
        meta = f"# saved\nparam=emb\nshard_id={server}\nrow_names={names}\nrow_dims={dims}\n"
        files[f"emb.block{server}.meta"] = f"{meta}count={count or len(lines)}\n"
        files[f"emb.block{server}.txt"] = "".join(f"{line}\n" for line in lines)
    return write(folder / "emb.shard", files).parent


def test_the_older_layout_in_its_three_forms(imported, tmp_path):
    latest = ["0\t5\t0\t1\t0.500000,1.000000,0.100000", "3\t1\t0\t0\t0.000000,0.000000,0.000000"]
    earlier, of_2020 = ["1\t5\t0\t1\t2,3,0.1,"], ["2\t4,5,\t0.1,\t"]
    folder = older(tmp_path, "Param,LearningRate", "2,1", latest, earlier, of_2020)
    assert "line 5" in imported(folder, 3, "sgd")[1]
    assert "line 4" in imported(folder, 2, "adam")[1]
    table, _ = imported(folder, 2, "sgd")
    assert table.pull(range(4), training=False).tolist() == [[0.5, 1], [2, 3], [4, 5], [0, 0]]


def test_the_older_layout_with_adam(imported, tmp_path):
    names, line = (
        "Param,LearningRate,Moment1,Moment2,Beta1Pow,Beta2Pow",
        "7\t1\t0\t1\t1,0.1,2,3,0.729,0.997003",
    )
    short = older(tmp_path / "short", names, "1,1,1,1,1,1", [line], count=2)
    assert "counts 2" in imported(short, 1, "adam")[1]
    row = imported(older(tmp_path, names, "1,1,1,1,1,1", [line]), 1, "adam")[0].inspect([7])
    assert [row[f"state_{slot}"].item() for slot in ("exp_avg", "exp_avg_sq", "step")] == [2, 3, 3]
