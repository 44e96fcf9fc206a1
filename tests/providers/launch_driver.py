"""Runs inside a job: launches ranks as the supervisor would, and reports on the scenario that is named."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from campaign_providers.clients import scheduler_client
from campaign_providers.launchers import Placement, launcher

VALUE = "a b,c=\"d\" 'e' $f\ng"
# Arguments: what to do next, then the rank variables.
RANK = r"""
action=$1; shift
for name; do [ -n "$name" ] && [ "$name" != : ] && rank=${!name} && [ -n "$rank" ] && break; done
printf '%s|%s|%s|%s' "$(hostname)" "$PWD" "$VALUE" "$(cat)" >"draft.$TAG.$rank"
mv "draft.$TAG.$rank" "$TAG.$rank"
eval "$action"
"""


class Driver:
    def __init__(self, kind, name):
        self.hosts = scheduler_client(kind, Path("jobs")).allocation().hosts
        self.launcher = launcher(name)

    def start(self, tag, indices, per_node, action="true", helper=False):
        hosts = tuple(self.hosts[index] for index in indices)
        hostfile = Path(f"hosts of {tag}").absolute()
        hostfile.write_text("".join(f"{host}\n" for host in hosts))
        stale = dict.fromkeys(self.launcher.rank_variables, "99")
        argv = ["bash", "-c", RANK, "rank", action, ":", *self.launcher.rank_variables]
        env = os.environ | stale | {"VALUE": VALUE, "TAG": tag}
        launches = self.launcher.launches(Placement(hosts, per_node, hostfile, helper=helper), argv, env)
        return [subprocess.Popen(each.argv, env=each.env, stdin=subprocess.DEVNULL) for each in launches]

    def beside_a_helper(self):
        helpers = self.start("helper", [0, 1, 2], 1, "until [ -e over ]; do sleep 0.1; done", helper=True)
        await_files("helper.0", "helper.1", "helper.2")
        codes = finish(self.start("rank", [0, 2], 2))
        if "SLURM_JOB_ID" in os.environ and self.launcher == launcher("srun"):  # a user's own, on every CPU
            codes.append(subprocess.call(["srun", "--immediate=20", "-N3", "-n12", "true"]))
        Path("over").touch()
        return codes + finish(helpers)

    def one_rank_fails(self):
        """Rank 0 fails. Rank 1 outlives it by a margin, and says so."""
        action = (
            "if [ $rank = 0 ]; then until [ -e rank.1 ]; do sleep 0.1; done; exit 3; fi; sleep 2; touch lived"
        )
        return finish(self.start("rank", [0, 1], 1, action))

    def past_a_frozen_node(self):
        stuck = self.start("stuck", [0, 1], 4, "sleep 300")
        await_files("frozen")
        for process in stuck:
            process.send_signal(signal.SIGKILL)
        finish(stuck)
        return finish(self.start("rank", [0, 2], 4))


def await_files(*names):
    while not all(map(os.path.exists, names)):
        time.sleep(0.05)


def finish(processes):
    return [process.wait() for process in processes]


if __name__ == "__main__":
    driver = Driver(*sys.argv[1:3])
    codes = getattr(driver, sys.argv[3])()
    Path("draft").write_text(json.dumps({"hosts": driver.hosts, "codes": codes}))
    Path("draft").rename("result")
