import subprocess
import sys
from contextlib import suppress

import psutil

import paramserver as ps

from ..helpers import ROOT, contents, until
from .running import example, needs_installed
from .test_examples import criteo_lines


def final_state(folder):
    """The weights and the optimizers' state."""
    with ps.local(checkpoint_dir=folder, restore="epoch-2") as client:
        rounds = client.table("trainers").stats()["round"]
        dense = contents(client, ignoring=["version"], only="dense")
        return rounds, dense["dense"], contents(client, ignoring=["version"], only="field")


def test_deepfm_killed_in_mid_epoch_resumes_to_the_same_bits(tmp_path):
    needs_installed("torch")
    # 801 examples train, so the second trainer has one batch fewer than the first.
    (data := tmp_path / "train.txt").write_text("".join(criteo_lines(1002)))
    command = ["-m", "examples.deepfm", data, "--batch-size=16", "--checkpoint-dir"]
    example(*command, tmp_path / "unbroken")

    command += [broken := tmp_path / "broken", "--save-every=5"]
    with subprocess.Popen([sys.executable, *command], cwd=ROOT) as job:
        try:
            until((broken / "epoch-1-at-160/manifest.json").exists, 120)
        finally:
            for process in [job, *psutil.Process(job.pid).children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()  # the trainers and the server too
    assert job.returncode == -9

    assert "resumed in epoch 1, at example" in example(*command)
    rounds, dense, fields = final_state(broken)
    assert (rounds, len(fields)) == (2 * 26, 26)
    assert (rounds, dense, fields) == final_state(tmp_path / "unbroken")
