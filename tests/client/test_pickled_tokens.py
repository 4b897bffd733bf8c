"""A token goes along to another process, but not into a pickle that may be stored."""

import copy
import os
import pickle  # noqa: TID251 (only what the test itself made)

import pytest

import paramserver as ps

from ..helpers import SUM, ZEROS, in_processes, needs_module

TOKEN = "a-token-for-this-test"


@pytest.fixture(scope="module")
def table():
    with ps.local(token=TOKEN) as client:
        yield client.sparse_table("items", dim=1, optimizer=SUM, initializer=ZEROS)


def read(table):
    try:
        return table.pull(7).item()
    except ps.Unauthorized:
        return "refused"
    finally:
        table._mode.drive(table._session.close())


def elsewhere(table, stored):
    found = [read(table), TOKEN.encode() in pickle.dumps(table), read(pickle.loads(stored))]
    os.environ["PARAMSERVER_TOKEN"] = TOKEN
    return [*found, read(pickle.loads(stored))]


def test_a_stored_table_takes_the_token_of_its_own_process_or_the_environment(table):
    stored = pickle.dumps(table)
    assert TOKEN.encode() not in stored
    assert read(pickle.loads(stored)) == read(copy.deepcopy(table)) == 0
    assert in_processes(elsewhere, [(table, stored)]) == [[0, False, "refused", 0]]


def test_rays_pickler_carries_the_token(table):
    assert TOKEN.encode() in needs_module("ray.cloudpickle").dumps(table)
