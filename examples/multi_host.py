"""One fit of rows that are spread over several processes. No row leaves its process.

With no arguments, this starts two processes that talk over the loopback interface. On a cluster,
run it on every host as `python multi_host.py FIRST_HOST:PORT HOSTS INDEX`.
"""

import ipaddress
import os
import socket
import subprocess
import sys

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

import jaxols

TRUTH = np.array([1.0, -2.0, 3.0], np.float32)


def work(address, hosts, index):
    # By default, JAX would listen on every interface and look for a cluster to join.
    jax.distributed.initialize(
        address,
        hosts,
        index,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
        initialization_timeout=60,
    )
    rng = np.random.default_rng(index)
    X = rng.standard_normal((40_000, 3), np.float32)
    y = X @ TRUTH + 5 + 2 * rng.standard_normal(len(X), np.float32)

    by_rows = NamedSharding(jax.make_mesh((jax.device_count(),), ("rows",)), PartitionSpec("rows"))
    X, y = (jax.make_array_from_process_local_data(by_rows, a) for a in (X, y))
    fit = jaxols.fit(X, y)
    print(f"Process {index}, {len(X):,} rows in all: {fit}")
    assert np.allclose(fit.coef, TRUTH, atol=0.05)


def stays_on_loopback():
    """The CPU collectives listen on whatever address the host's name has."""
    try:
        addresses = [entry[4][0] for entry in socket.getaddrinfo(socket.gethostname(), None)]
    except OSError:
        return False
    return all(ipaddress.ip_address(address).is_loopback for address in addresses)


def run_locally(script, hosts=2):
    """Run `script ADDRESS HOSTS INDEX` in several processes, and return their exit codes."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    direct = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    commands = [[sys.executable, script, address, str(hosts), str(i)] for i in range(hosts)]
    workers = [subprocess.Popen(c, env=direct | {"JAX_PLATFORMS": "cpu"}) for c in commands]
    try:
        return [worker.wait(timeout=120) for worker in workers]
    finally:
        for worker in workers:
            worker.kill()


if __name__ == "__main__":
    if len(sys.argv) > 1:
        work(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
    elif not stays_on_loopback():
        print("Skipped: this host's name does not resolve to a loopback address.")
    else:
        assert run_locally(__file__) == [0, 0]
