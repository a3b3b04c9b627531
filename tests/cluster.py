"""A bench on a real Ray cluster of two nodes, one of which is lost. Run only where there is no network but loopback."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

from commands import command, environment

assert [name for _, name in socket.if_nameindex()] == ["lo"]
subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")

from ray._private.node import Node  # noqa: E402
from ray.cluster_utils import Cluster  # noqa: E402

Node.start_api_server = lambda *args, **kwargs: None  # it asks cloud metadata addresses, even with statistics off
folder = Path(sys.argv[1])
small = {"num_cpus": 1, "object_store_memory": 80 * 2**20}
cluster = Cluster(initialize_head=True, head_node_args=small | {"include_dashboard": False})
try:
    second = cluster.add_node(**small)
    options = ["--ray", cluster.address, "--device", "cpu", "--against", "eager", "--results", folder / "results.jsonl"]
    bench = subprocess.Popen(command("bench", folder / "suite", *options), env=environment())
    while len(list(folder.glob("waiting-*"))) < 2 and bench.poll() is None:
        time.sleep(0.1)
    cluster.remove_node(second, allow_graceful=False)
    (folder / "go").touch()
    sys.exit(bench.wait())
finally:
    cluster.shutdown()
