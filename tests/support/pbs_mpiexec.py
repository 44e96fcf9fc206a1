"""An mpiexec with the documented flags and variables of PALS, whose ranks all start on this machine."""

import argparse
import os
import signal
import subprocess
import sys
from pathlib import Path


def parse():
    parser = argparse.ArgumentParser("mpiexec", allow_abbrev=False)
    parser.add_argument("--version", action="version", version="mpiexec version 1.2.12 revision stand-in")
    parser.add_argument("-n", "--np", type=int, default=1)
    parser.add_argument("--ppn", "-ppn", type=int, default=1)
    parser.add_argument("--hostfile", default=os.environ.get("PBS_NODEFILE"))
    for option in ("--cpu-bind", "--depth", "--pmi"):
        parser.add_argument(option)
    for flag in ("--envall", "--genvall", "--no-vni", "--line-buffer"):
        parser.add_argument(flag, action="store_true")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    return parser.parse_args()


def main():
    options = parse()
    hosts = Path(options.hostfile).read_text().split()
    allocated = Path(os.environ.get("PBS_NODEFILE", options.hostfile)).read_text().split()
    if options.np > len(hosts) * options.ppn or not set(hosts) <= set(allocated):
        sys.exit(f"mpiexec: cannot place {options.np} ranks on {hosts} within {allocated}")
    ranks = {}

    def forward(number, _):
        for process, _, _ in ranks.values():
            process.send_signal(number)

    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, forward)
    for rank in range(options.np):
        node, local = divmod(rank, options.ppn)
        place = {"RANKID": rank, "LOCAL_RANKID": local, "NODEID": node, "LOCAL_SIZE": options.ppn}
        env = os.environ | {f"PALS_{key}": str(value) for key, value in place.items()}
        process = subprocess.Popen(options.command, env=env | {"PMIX_RANK": str(rank)})
        ranks[process.pid] = process, rank, hosts[node]
    first_failure = 0
    while ranks:
        pid, status = os.wait()
        process, rank, host = ranks.pop(pid)
        code = process.returncode = os.waitstatus_to_exitcode(status)
        if code:
            how = f"died from signal {-code}" if code < 0 else f"exited with code {code}"
            print(f"{host}: rank {rank} {how}", file=sys.stderr, flush=True)
            first_failure = first_failure or (128 - code if code < 0 else code)
    sys.exit(first_failure)


if __name__ == "__main__":
    main()
