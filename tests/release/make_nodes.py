"""Records what the release's running jobs send to the nodes, and what they look for in the package."""

import json
import os
import shutil
import subprocess
from pathlib import Path

from tests.release import frozen, nodes
from tests.release.archive import blank
from tests.release.compare import ANYTHING, NUMBER, steady
from tests.release.make_projects import Campaign, environment
from tests.release.make_surface import python_names
from tests.support.cluster import slurm_cluster
from tests.support.waiting import wait_for

NODE = Path(__file__).with_name("node")

READ_PACKAGE = """
import importlib.metadata, inspect, json
from campaign.policy.logs import table
from campaign.remote.function import campaign_remote
points = importlib.metadata.distribution("parsl-campaign").entry_points
print(json.dumps({
    "entry points": {f"{point.group}/{point.name}": point.value for point in points},
    "remote function": inspect.getsource(campaign_remote),
    "signature kinds": list(table.Kind),
    "signature placeholders": table._PLACEHOLDERS,
}))
"""
READ_LOADED = """
import importlib, json, sys
importlib.import_module(sys.argv[1])
loaded = {name: module for name, module in sys.modules.items() if name.startswith("campaign.node.")}
print(json.dumps({name: [key for key in vars(loaded[name]) if key[:2] != "__"] for name in sorted(loaded)}))
"""


def record_job(python, folder, profile):
    """The files of the job's first attempt, and one request of each kind."""
    campaign, tap = Campaign(python, folder / "user/project"), folder / "tap"
    shutil.copytree(NODE, campaign.folder, ignore=shutil.ignore_patterns("sitecustomize.py", "__pycache__"))
    (folder / "path").mkdir()
    shutil.copy(NODE / "sitecustomize.py", folder / "path")
    with environment({"TAP": str(tap), "PYTHONPATH": str(folder / "path")}):
        campaign.cli("run", "demo.yaml", "--profile", profile, "--detach")
    log = campaign.run / "stages/train/logs/job-000001.log"
    try:
        wait_for(lambda: log.exists() and log.read_text().count("step: 1 ") > 1, "the second attempt", 300)
    finally:
        campaign.cli("stop")
    job = {"requests": {}}
    for kind, value in map(json.loads, tap.read_text().splitlines()):
        if kind != "request":
            job.setdefault(kind, value)
        elif value.get("mark") != "":
            job["requests"].setdefault(value["do"], value)
    agents = job["agents.json"]
    token = agents["agent"].rpartition("-")[2]
    values = {
        "<PATH>": job["launch.json"]["env"]["PATH"],
        "<PYTHON>": str(python),
        "<PROJECT>/path": str(folder / "path"),
        "<PROJECT>": str(campaign.folder),
        "<TOKEN>-1": f"{token}-2",  # the request to leave came in the second attempt
        "<TOKEN>": token,
        "key-of-<TOKEN>": agents["key"],
        "rank-key-of-<TOKEN>": agents["rank_key"],
    }
    return json.loads(blank(json.dumps(job), values))


def twice(conversation, python, work, *arguments):
    first, second = (conversation(python, work / os.urandom(4).hex(), *arguments) for _ in range(2))
    return steady(first, second, lambda text: "exited" not in text)


def read(python, program, *arguments):
    return json.loads(subprocess.check_output([python, "-P", "-c", program, *arguments]))


def make(python, work):
    jobs = {"cold": record_job(python, work / "cold", "cold")}
    with slurm_cluster(nodes=1) as cluster, environment(cluster.env):  # no local agent keeps a warm parent
        jobs["warm"] = record_job(python, work / "warm", "warm")
    said = nodes.listen(python, work / "said", jobs["cold"])
    heard = {profile: twice(nodes.supervise, python, work, job) for profile, job in jobs.items()}
    assert [answers["forked"] for answers in heard.values()] == [False, True]
    for answers in heard.values():  # these depend on the machine
        answers["devices"]["value"] = NUMBER
        for row in answers["inspect"]["value"]:
            row["busy"] = ANYTHING
    from_ranks = twice(nodes.listen, python, work, jobs["cold"])
    from_ranks["hook's hello"]["stack_signal"] = NUMBER
    return {
        "nodes": {
            "jobs": jobs,
            "said by the shim and hook": said,
            "heard by the supervisor": heard,
            "heard by the agent": from_ranks,
            "heard from a new agent": twice(nodes.rejoin, python, work, jobs["cold"], said),
        },
        "paths": {
            **read(python, READ_PACKAGE),
            "names": python_names(python, frozen.NAMES),
            "recipes": python_names(python, frozen.RECIPES),
            "loaded": {process: read(python, READ_LOADED, process) for process in frozen.LATE},
        },
    }
