"""Random sequences of operations, against a model made of a dict."""

import uuid

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

import paramserver as ps

from . import fault_model

ids = st.sampled_from([0, 2**53 + 1, 2**63, 2**64 - 1]) | st.integers(0, 150)
rows = st.lists(st.tuples(ids, st.integers(-8, 8)), max_size=80)
START, PADDING = 2.0, 3
f32 = np.float32


def columns(pairs):
    return [id_ for id_, _ in pairs], [[value] for _, value in pairs]


@pytest.fixture
def client(tmp_path):
    with ps.local(data_dir=tmp_path) as client:
        yield client


@pytest.mark.parametrize(
    "storage", [{"type": "memory"}, fault_model.ON_DISK], ids=["memory", "disk"]
)
def test_a_sparse_table_behaves_like_a_dict(client, storage):
    class Machine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.model = {}  # id: (weight, momentum)
            self.table = client.sparse_table(
                uuid.uuid4().hex,
                dim=1,
                padding_id=PADDING,
                initializer={"type": "constant", "value": START},
                optimizer={"type": "sgd", "lr": 1, "momentum": 0.5},
                storage=storage,
            )

        def row(self, id_):
            return self.model.get(id_, (f32(START), f32(0)))

        @rule(pairs=rows)
        def push(self, pairs):
            self.table.push(*columns(pairs))
            for id_ in {id_ for id_, _ in pairs} - {PADDING}:
                weight, momentum = self.row(id_)
                momentum = momentum / 2 + f32(sum(grad for key, grad in pairs if key == id_))
                self.model[id_] = (weight - momentum, momentum)

        @rule(pairs=rows)
        def assign(self, pairs):
            self.table.assign(*columns(pairs))
            for id_, value in pairs:
                if id_ != PADDING:
                    self.model[id_] = (f32(value), self.row(id_)[1])

        @rule(doomed=st.lists(ids, max_size=60))
        def delete(self, doomed):
            assert self.table.delete(doomed) == len(self.model.keys() & doomed)
            self.model = {id_: row for id_, row in self.model.items() if id_ not in doomed}

        @rule()
        def clear(self):
            self.table.clear()
            self.model = {}

        @rule(wanted=st.lists(ids, max_size=60), training=st.booleans())
        def pull(self, wanted, training):
            visible = [id_ in self.model or (training and id_ != PADDING) for id_ in wanted]
            expected = [
                self.row(id_)[0] * shown for id_, shown in zip(wanted, visible, strict=True)
            ]
            assert self.table.pull(wanted, training=training)[:, 0].tolist() == expected

        @invariant()
        def holds_the_same_rows(self):
            page = self.table.scan()
            found = sorted(zip(page.ids.tolist(), page.values[:, 0].tolist(), strict=True))
            assert found == sorted((id_, row[0]) for id_, row in self.model.items())
            assert self.table.stats()["rows"] == len(self.model)

        def teardown(self):
            self.table.drop()

    run_state_machine_as_test(Machine, settings=settings(max_examples=25, stateful_step_count=30))


@pytest.mark.parametrize("servers", [1, 3])
def test_sums_stay_exact_through_restarts_snapshots_full_disks_and_dead_servers(tmp_path, servers):
    outcomes = fault_model.run(tmp_path, servers, rounds=1, seed=servers, disk=servers > 1)
    assert outcomes["full_disk", "OutOfSpace"] > 0
    assert outcomes["dead_server", "Unavailable"] > 0
