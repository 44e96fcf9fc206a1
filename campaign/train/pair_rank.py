"""One rank of a pair test: joins its pair's process group, measures, and prints one line for the supervisor.

One launch may hold several pairs, so the rank first replaces the launch's numbering with its pair's.
"""

import json
import os
import sys

import torch.distributed as dist

from campaign.train.measuring import measure_all_reduce, measure_products
from campaign.train.runtime import setup


def main(pairs: str, prefix: str, timeout: str) -> int:
    """`pairs` is a JSON list of each pair's hosts, with the address and port at which they meet."""
    host, per_node = os.environ["CAMPAIGN_HOST"], int(os.environ["LOCAL_WORLD_SIZE"])
    hosts, address, port = next(pair for pair in json.loads(pairs) if host in pair[0])
    os.environ.update(
        RANK=str(hosts.index(host) * per_node + int(os.environ["LOCAL_RANK"])),
        WORLD_SIZE=str(len(hosts) * per_node),
        MASTER_ADDR=address,
        MASTER_PORT=str(port),
    )
    runtime = setup(timeout=float(timeout))
    product = measure_products(runtime.device)
    bandwidth = measure_all_reduce(runtime.device).bandwidth
    line = {"host": host, "rank": runtime.rank, "bandwidth": bandwidth, **product._asdict()}
    os.write(sys.stdout.fileno(), f"\n{prefix}{json.dumps(line)}\n".encode())
    dist.destroy_process_group()
    return 0
