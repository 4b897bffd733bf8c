"""Sync training on three hosts, while cables are pulled. Run it inside `helpers.isolated`."""

import json
import os
import subprocess
import time
from contextlib import contextmanager

from .. import sync_job
from ..helpers import COMMAND, until

HOSTS = [f"10.77.0.{n}" for n in (10, 11, 12)]
PEERS = [f"http://{host}:8000" for host in HOSTS]
# The host, what it stops hearing, and what it stops saying.
CUTS = [
    (2, "drop", "drop"),
    (1, "accept", f"ip daddr {HOSTS[0]} drop"),  # It follows decisions, and the lead never hears.
    (0, "drop", "drop"),
    (2, "meta l4proto tcp reject with tcp reset", "accept"),
]


def shell(script, **options):
    return subprocess.run(["sh", "-ec", script], check=True, text=True, **options)


def add_hub():
    shell(
        "mount -t tmpfs none /run; ip link add hub up type bridge; ip addr add 10.77.0.1/24 dev hub"
    )


def add_host(name, address):
    shell(
        f"ip netns add {name}; "
        f"ip link add to-{name} up master hub type veth peer name eth0 netns {name}; "
        f"ip -n {name} addr add {address}/24 dev eth0; "
        f"ip -n {name} link set eth0 up; ip -n {name} link set lo up"
    )


def start_hosts():
    add_hub()
    servers = []
    for rank, host in enumerate(HOSTS):
        add_host(f"host{rank}", host)
        flags = [f"--host={host}", f"--peers={','.join(PEERS)}", f"--rank={rank}"]
        command = ["ip", "netns", "exec", f"host{rank}", *COMMAND, "serve", *flags]
        servers.append(subprocess.Popen(command, stdout=subprocess.PIPE))
    for server in servers:
        assert b"listening" in server.stdout.readline()


@contextmanager
def cut(rank, incoming, outgoing):
    nft = f"ip netns exec host{rank} nft"
    rules = f"""table inet cut {{
        chain heard {{ type filter hook input priority 0; counter; {incoming}; }}
        chain said {{ type filter hook output priority 0; {outgoing}; }}
    }}"""
    shell(f"{nft} -f -", input=rules + "\n")
    yield
    until(lambda: "packets 0 " not in shell(f"{nft} list ruleset", capture_output=True).stdout)
    time.sleep(1.5)
    shell(f"{nft} flush ruleset")


if __name__ == "__main__":
    os.environ["PARAMSERVER_TOKEN"] = "secret"
    start_hosts()
    print(json.dumps(sync_job.run(PEERS[1], "job", [cut(*each) for each in CUTS])))
