"""A Ray cluster on the loopback interface, which contacts nothing beyond it."""

import json
import os
import secrets
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def local_ray(folder, environment, nodes):
    """Yields its address, and the environment for a driver. A node is its CPUs, its GPUs and its own variables."""
    # Even with the dashboard and usage statistics off, Ray asks the clouds' metadata servers where it is running,
    # unless this file tells it.
    Path(folder, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    environment = {
        **{name: value for name, value in os.environ.items() if not name.startswith("RAY_")},
        **environment,
        "HOME": str(folder),
        "RAY_TMPDIR": str(folder),
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "",  # it would report even that statistics are off
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or it finds its address by a route to a public DNS server
    }
    command = [sys.executable, "-P", __file__, json.dumps(nodes)]
    with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as host:
        address = next((line.strip() for line in host.stdout if line.startswith("127.0.0.1:")), None)
        assert address, "Ray did not start"
        yield address, environment


def _host(nodes):
    """Keeps the nodes until its input is closed."""
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    for cpus, gpus, variables in nodes:
        os.environ.update(variables)
        # Ray asks a metadata server about any TPU that it finds, so it is told that there is none.
        cluster.add_node(num_cpus=cpus, num_gpus=gpus, resources={"TPU": 0}, include_dashboard=False)
    print(cluster.address, flush=True)
    sys.stdin.read()
    cluster.shutdown()


if __name__ == "__main__":
    _host(json.loads(sys.argv[1]))
