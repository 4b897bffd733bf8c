import importlib.util
import re
import sys

from ..helpers import isolated, missing


def test_servers_on_a_ray_cluster_of_two_nodes():
    if importlib.util.find_spec("ray") is None:
        missing("ray")
    output = isolated(sys.executable, "-m", "tests.client.on_ray", timeout=280)
    error, baseline = map(float, re.search(r"RMSE (\S+) \(baseline (\S+)\)", output).groups())
    assert error < baseline / 10
    assert "all checks passed" in output
