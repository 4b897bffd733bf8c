"""Short forms of the resize run, and of the run with all features."""

import pytest

from ..helpers import needs_module
from . import everything, resize


def test_every_sum_is_exact_through_resizes_and_kills(tmp_path):
    report = resize.run(tmp_path, resizes=1, seed=1, traps_a_kind=1)
    assert report["kills"] >= 3


def test_the_run_fails_if_retry_records_stay_behind(tmp_path):
    with pytest.raises(AssertionError, match="the trainer") as caught:
        resize.run(tmp_path, resizes=10, seed=1, traps_a_kind=0, without_take_over=True)
    assert "a wrong sum" in str(caught.value.__cause__)


def test_all_features_together_give_the_bits_of_a_plain_server(tmp_path):
    needs_module("torch")
    report = everything.through(tmp_path, kills=4, seed=1, is_short=True)
    assert report["kills"] == 1
