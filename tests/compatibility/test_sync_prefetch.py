"""The client sends its pulls with the barrier call only to a server that says it takes them."""

from contextlib import ExitStack

from ..api.test_reads_after_barrier import Job, step


def test_a_released_server_gets_the_barrier_call_and_the_pull_separately(release, tmp_path, name):
    with release.servers(1, tmp_path) as server, ExitStack() as stack:
        job = Job(stack, server.url, name)
        worker, before = job.open(0, workers=1), job.requests()
        assert [step(worker, 2).mean() for _ in range(2)] == [2, 4]
        assert job.requests() - before == {"batch 200": 2, "barrier 200": 2, "pull_sparse 200": 2}
