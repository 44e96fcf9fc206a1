"""What every scheduler client promises, on each scheduler."""

import json
import sys
import time
from dataclasses import replace

import pytest

from campaign_providers.clients import scheduler_client
from campaign_providers.jobs import Refused
from tests.providers.bench import on
from tests.support.waiting import wait_for

pytestmark = on("local", "slurm", "pbs")

ODD = "a b'c\"d,e$HOME`id`%j\n#PBS -q nosuch\n#SBATCH -p nosuch\r\né;*"

CHAIN = """
import pathlib, sys
from campaign_providers.clients import scheduler_client
from campaign_providers.jobs import JobRequest
kind, link, here = sys.argv[1], int(sys.argv[2]), pathlib.Path.cwd()
client = scheduler_client(kind, here / "jobs")
mine = client.allocation()
if link < 3:
    command = (sys.executable, sys.argv[0], kind, str(link + 1))
    client.submit(JobRequest("link", command, link + 1, 300, here / "chain.log", here, after=mine.job))
print("link", link, "on", len(mine.hosts), flush=True)
"""


def test_endings_and_exit_codes_reach_another_client(bench):
    good, bad = bench.submit("echo out; echo err >&2"), bench.submit("exit 7")
    bench.ended(good), bench.ended(bad)
    infos = scheduler_client(bench.kind, bench.folder / "jobs").status([good, "999999", bad])
    assert [(info.state, info.ending, info.exit_code) for info in infos.values()] == [
        ("ended", "completed", 0),
        ("ended", None, None),
        ("ended", "failed", 7),
    ]
    assert infos[good].name == bench.requests[good].name
    assert bench.log(good) == "out\nerr\n"
    assert bench.client.status([]) == {}


def test_a_successor_waits_and_follows_a_cancelled_job(bench):
    first = bench.start_gated()
    second = bench.submit(after=first)
    infos = bench.client.status([first, second]).values()
    assert [(info.state, info.stuck) for info in infos] == [("running", False), ("queued", False)]
    assert not bench.log(second)
    bench.cancel(first)
    assert bench.ended(second).ending == "completed"
    assert bench.ended(first).ending == "cancelled"


def test_jobs_submit_their_own_successors(bench):
    (bench.folder / "link.py").write_text(CHAIN)
    log = bench.folder / "chain.log"
    job = bench.submit((sys.executable, "link.py", bench.kind, "1"), log=log)
    wait_for(lambda: "link 3" in bench.log(job) or "Error" in bench.log(job), "the third link")
    assert log.read_text().splitlines() == ["link 1 on 1", "link 2 on 2", "link 3 on 3"]
    wait_for(lambda: not bench.client.find("link"), "the chain to end")


def test_a_job_may_follow_one_that_is_forgotten(bench):
    assert bench.ended(bench.submit(after="999999")).ending == "completed"


def test_find_and_cancel_go_by_the_exact_name(bench):
    job = bench.start_gated()
    name = bench.requests[job].name
    waiting = bench.submit(name=name + "x", after=job)
    assert [(info.id, info.state) for info in bench.client.find(name)] == [(job, "running")]
    assert bench.client.find(name[:-1]) == []

    bench.client.cancel(job, name + "x")
    bench.client.cancel("999999", name)
    bench.cancel(waiting)
    assert bench.ended(waiting).ending == "cancelled"
    bench.open_gate()
    assert bench.ended(job).ending == "completed"
    bench.cancel(job)
    assert bench.client.find(name) == bench.client.find(name + "x") == []
    assert not bench.log(waiting)


def test_a_job_knows_its_allocation(bench):
    assert bench.client.allocation() is None
    before = time.time()
    job = bench.submit_reporter(nodes=3, walltime=600)
    report = bench.report(job)
    assert list(report) == [bench.kind]
    assert report[bench.kind]["job"] == job
    assert len(set(report[bench.kind]["hosts"])) == 3
    assert before + 598 <= report[bench.kind]["deadline"] <= time.time() + 601


def test_exclusions_leave_enough_good_hosts_and_strand_nothing(bench):
    bad = bench.report(bench.submit_reporter())[bench.kind]["hosts"][0].partition(".")[0]
    first = bench.start_gated(nodes=4)
    excluding = bench.submit_reporter(nodes=2, exclude=(bad, "unheard-of"))
    altered = bench.submit_reporter(nodes=2, after=first)
    crowded = bench.submit_reporter(nodes=4, after=first, exclude=(bad,))
    for job in (altered, crowded, first):
        bench.client.exclude(job, replace(bench.requests[job], exclude=(bad, "unheard-of")))
    bench.open_gate()
    for job in (excluding, altered):
        hosts = [host.partition(".")[0] for host in bench.report(job)[bench.kind]["hosts"]]
        assert len(set(hosts) - {bad}) >= 2
        assert bad not in hosts or bench.kind == "pbs"
    assert len(bench.report(crowded)[bench.kind]["hosts"]) == 4


def test_release_frees_a_successor_where_the_scheduler_can(bench):
    first = bench.start_gated()
    second = bench.submit(after=first)
    bench.client.release(second)
    if bench.kind == "pbs":
        bench.open_gate()
    assert bench.ended(second).ending == "completed"
    bench.client.release(second)


@pytest.mark.parametrize("odd", [ODD, "back\\slash %x"], ids=["everything", "backslash"])
def test_odd_paths_and_values_stay_text(bench, odd):
    folder = bench.folder / odd
    folder.mkdir()
    show = (
        "import json, os, sys; print(json.dumps([os.getcwd(), os.environ['A'], os.environ['B'], sys.argv]))"
    )
    job = bench.submit(
        (sys.executable, "-c", show, odd, ""),
        workdir=folder,
        log=folder / f"{odd}.log",
        base_env={"A": odd},
        env={"B": odd},
    )
    assert bench.ended(job).ending == "completed"
    assert json.loads(bench.log(job)) == [str(folder), odd, odd, ["-c", odd, ""]]
    assert [path.name for path in folder.iterdir()] == [f"{odd}.log"]


def test_setup_runs_between_the_two_environments_and_its_failure_is_logged(bench):
    good = bench.submit(
        'echo "$A $B $C $PWD"',
        base_env={"A": "base", "B": "base"},
        setup=('export B="$A-setup" C=setup', "cd /"),
        env={"C": "last"},
    )
    bad = bench.submit("echo ran", setup=("no-such-program x", "true"))
    assert bench.ended(good).ending == "completed"
    assert bench.log(good) == f"base base-setup last {bench.folder}\n"
    assert (bench.ended(bad).ending, bench.ended(bad).exit_code) == ("failed", 127)
    assert bench.log(bad).endswith("job set-up failed with exit 127: no-such-program x\n")


@pytest.mark.parametrize(
    "change", [{"name": "a b"}, {"nodes": 0}, {"env": {"A;B": ""}}, {"command": ("a\0",)}], ids=str
)
def test_a_bad_request_is_refused_and_leaves_nothing(bench, change):
    with pytest.raises(Refused):
        bench.client.submit(replace(bench.request(), **change))
    assert not (bench.folder / "jobs").exists()
