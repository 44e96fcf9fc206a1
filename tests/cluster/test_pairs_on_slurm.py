"""Pair tests and the doctor on a real Slurm, with real gloo over links that are really slowed or cut."""

import pytest

from tests.support.campaigns import toy
from tests.support.cluster import slurm_cluster
from tests.support.spoilt_torch import spoilt_python

pytestmark = [pytest.mark.slurm, pytest.mark.torch]


@pytest.fixture
def slurm(project):
    with slurm_cluster(CLUSTER_SLURMD_TIMEOUT="300") as cluster:
        project.use(cluster.env | {"OMP_NUM_THREADS": "1"})
        yield cluster
        project.close()
    project.close = lambda: None


def slow_link(cluster, host):
    shaping = ["tbf", "rate", "8mbit", "burst", "32kbit", "latency", "400ms"]
    cluster.do("exec", host, "/usr/sbin/tc", "qdisc", "add", "dev", "eth0", "root", *shaping)


def start(project, arguments, **keys):
    """The products are paced. On shared cores, a healthy node's can take five times as long as another's."""
    python = spoilt_python(project.root, **{f"sl{number}": "paced product" for number in range(1, 5)})
    stage = toy(pair_test=True, **keys) | {"command": f"{python} toy.py {arguments}"}
    project.start({"train": stage}, site="slurm")
    project.wait(lambda: project.stage()["attempts"], "the pair test", timeout=350)


def train(project, **keys):
    start(project, "--steps 2", **keys)
    status = project.until_settled()
    assert status["state"] == "done", project.notes()
    (attempt,) = status["stages"]["train"]["attempts"]
    return attempt["hosts"], status["excluded"], project.state().history.host_incidents


def test_a_node_with_a_slow_link_is_swapped_out_and_is_the_last_resort(project, slurm):
    slow_link(slurm, "sl2")
    start(project, f"--pace 0.1 --until {project.gate}", nodes=3, spares=1)
    first = project.until_saved()
    assert (first.hosts, project.status()["excluded"]) == (("sl1", "sl3", "sl4"), ["sl2"])
    assert "the all-reduce ran at" in project.state().history.host_incidents["sl2"][0].reason
    slurm.do("kill-node", "sl4")
    second = project.until_saved(attempt=2)
    assert (second.job, second.hosts) == (first.job, ("sl1", "sl2", "sl3"))


def test_a_slow_node_trains_if_there_is_no_spare(project, slurm):
    slow_link(slurm, "sl3")
    hosts, excluded, incidents = train(project, nodes=4)
    assert (len(hosts), excluded) == (4, [])
    verdicts = {host: [each.verdict for each in events] for host, events in incidents.items()}
    assert verdicts == {"sl3": ["slow"]}, project.notes()


def test_a_node_whose_fast_network_is_down_is_swapped_for_the_spare(project, slurm):
    """Gloo gets an address of its own, which sl3 has lost. Heartbeats and the probe do not notice."""
    for number in (1, 2, 4):
        address = [f"10.78.0.{number}/24", "dev", "eth0", "label", "eth0:fast"]
        slurm.do("exec", f"sl{number}", "/usr/sbin/ip", "address", "add", *address)
    project.use({"GLOO_SOCKET_IFNAME": "eth0:fast"})
    hosts, excluded, incidents = train(project, nodes=3, spares=1)
    assert (hosts, excluded, list(incidents)) == (["sl1", "sl2", "sl4"], ["sl3"], ["sl3"])


def test_doctor_measures_a_slow_link_and_fails_that_check_alone(project, slurm):
    slow_link(slurm, "sl2")
    verdict = project.json("doctor", "--nodes", "2", "--min-bandwidth", "0.01", code=1)
    (failed,) = [check for check in verdict["checks"] if not check["ok"]]
    assert (failed["name"], failed["detail"]) == ("an all-reduce crosses nodes", "it is slower than 10 MB/s")
    assert verdict["stack"]["scheduler"].startswith("slurm 2")
