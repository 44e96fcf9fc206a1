"""What every scheduler client promises, as tests that submit real jobs."""

import json
import sys
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import pytest

from campaign.testing.harness import SchedulerHarness
from campaign_providers.clients import scheduler_client
from campaign_providers.jobs import Refused

_ODD = "a b'c\"d,e$HOME`id`%j\n#PBS -q nosuch\n#SBATCH -p nosuch\r\né;*"

_CHAIN = """
import json, pathlib, sys
from campaign_providers.clients import scheduler_client
from campaign_providers.jobs import JobRequest
kind, name, site, link = sys.argv[1], sys.argv[2], json.loads(sys.argv[3]), int(sys.argv[4])
here = pathlib.Path.cwd()
client = scheduler_client(kind, here / "jobs", site.get("account"))
mine = client.allocation()
if link < 3:
    command = (sys.executable, *sys.argv[:4], str(link + 1))
    client.submit(JobRequest(name, command, link + 1, 300, here / "chain.log", here, after=mine.job, **site))
print(f"link {link} on {len(mine.hosts)}", flush=True)
"""


class SchedulerContract:
    """Subclass it under a name that starts with `Test`, and set `scheduler`. It needs four nodes."""

    scheduler: ClassVar[str]  # the name of its entry point
    site: ClassVar[Mapping[str, Any]] = {}  # fields of every `JobRequest`, such as `queue` and `account`
    excludes_hosts: ClassVar[bool] = True  # False if it gives extra nodes instead, as PBS does
    releases_successors: ClassVar[bool] = True  # False if `release` can do nothing
    forgotten_job: ClassVar[str] = "999999"  # a well-formed id that no job has
    timeout: ClassVar[float] = 90  # seconds that a job may take to start or to end
    poll: ClassVar[float] = 0.05  # seconds between queries; raise it on a shared cluster

    @pytest.fixture
    def harness(self, tmp_path: Path) -> Iterator[SchedulerHarness]:
        harness = SchedulerHarness(self.scheduler, tmp_path, self.site, self.timeout, self.poll)
        yield harness
        harness.clear()

    def test_endings_and_exit_codes_reach_another_client(self, harness: SchedulerHarness) -> None:
        good, bad = harness.submit("echo out; echo err >&2"), harness.submit("exit 7")
        harness.ended(good)
        harness.ended(bad)
        infos = scheduler_client(harness.kind, harness.folder / "jobs", harness.site.get("account")).status(
            [good, self.forgotten_job, bad]
        )
        assert [(info.state, info.ending, info.exit_code) for info in infos.values()] == [
            ("ended", "completed", 0),
            ("ended", None, None),
            ("ended", "failed", 7),
        ]
        assert infos[good].name == harness.requests[good].name
        assert harness.log(good) == "out\nerr\n"
        assert harness.client.status([]) == {}

    def test_a_successor_waits_and_follows_a_cancelled_job(self, harness: SchedulerHarness) -> None:
        first = harness.start_gated()
        second = harness.submit(after=first)
        infos = harness.client.status([first, second]).values()
        assert [(info.state, info.stuck) for info in infos] == [("running", False), ("queued", False)]
        assert not harness.log(second)
        harness.cancel(first)
        assert harness.ended(second).ending == "completed"
        assert harness.ended(first).ending == "cancelled"

    def test_jobs_submit_their_own_successors(self, harness: SchedulerHarness) -> None:
        (harness.folder / "link.py").write_text(_CHAIN)
        log, name = harness.folder / "chain.log", harness.request().name
        job = harness.submit(
            (sys.executable, "link.py", harness.kind, name, json.dumps(harness.site), "1"), log=log
        )
        harness.wait_for(
            lambda: "link 3" in harness.log(job) or "Error" in harness.log(job), "the third link"
        )
        assert log.read_text().splitlines() == ["link 1 on 1", "link 2 on 2", "link 3 on 3"]
        harness.wait_for(lambda: not harness.client.find(name), "the chain to end")

    def test_a_job_may_follow_one_that_is_forgotten(self, harness: SchedulerHarness) -> None:
        assert harness.ended(harness.submit(after=self.forgotten_job)).ending == "completed"

    def test_find_and_cancel_go_by_the_exact_name(self, harness: SchedulerHarness) -> None:
        job = harness.start_gated()
        name = harness.requests[job].name
        waiting = harness.submit(name=name + "x", after=job)
        assert [(info.id, info.state) for info in harness.client.find(name)] == [(job, "running")]
        assert harness.client.find(name[:-1]) == []

        harness.client.cancel(job, name + "x")
        harness.client.cancel(self.forgotten_job, name)
        harness.cancel(waiting)
        assert harness.ended(waiting).ending == "cancelled"
        harness.open_gate()
        assert harness.ended(job).ending == "completed"
        harness.cancel(job)
        assert harness.client.find(name) == harness.client.find(name + "x") == []
        assert not harness.log(waiting)

    def test_a_job_knows_its_allocation(self, harness: SchedulerHarness) -> None:
        assert harness.client.allocation() is None
        before = time.time()
        job = harness.submit_reporter(nodes=3, walltime=600)
        report = harness.report(job)
        assert list(report) == [harness.kind]
        assert report[harness.kind]["job"] == job
        assert len(set(report[harness.kind]["hosts"])) == 3
        assert before + 598 <= report[harness.kind]["deadline"] <= time.time() + 601

    def test_exclusions_leave_enough_good_hosts_and_strand_nothing(self, harness: SchedulerHarness) -> None:
        bad = harness.report(harness.submit_reporter())[harness.kind]["hosts"][0].partition(".")[0]
        first = harness.start_gated(nodes=4)
        excluding = harness.submit_reporter(nodes=2, exclude=(bad, "unheard-of"))
        altered = harness.submit_reporter(nodes=2, after=first)
        crowded = harness.submit_reporter(nodes=4, after=first, exclude=(bad,))
        for job in (altered, crowded, first):
            harness.client.exclude(job, replace(harness.requests[job], exclude=(bad, "unheard-of")))
        harness.open_gate()
        for job in (excluding, altered):
            hosts = [host.partition(".")[0] for host in harness.report(job)[harness.kind]["hosts"]]
            assert len(set(hosts) - {bad}) >= 2
            assert bad not in hosts or not self.excludes_hosts
        assert len(harness.report(crowded)[harness.kind]["hosts"]) == 4

    def test_release_frees_a_successor_where_the_scheduler_can(self, harness: SchedulerHarness) -> None:
        first = harness.start_gated()
        second = harness.submit(after=first)
        harness.client.release(second)
        if not self.releases_successors:
            harness.open_gate()
        assert harness.ended(second).ending == "completed"
        harness.client.release(second)

    @pytest.mark.parametrize("odd", [_ODD, "back\\slash %x"], ids=["everything", "backslash"])
    def test_odd_paths_and_values_stay_text(self, harness: SchedulerHarness, odd: str) -> None:
        folder = harness.folder / odd
        folder.mkdir()
        show = "import json, os, sys; print(json.dumps([os.getcwd(), *map(os.getenv, 'AB'), sys.argv]))"
        job = harness.submit(
            (sys.executable, "-c", show, odd, ""),
            workdir=folder,
            log=folder / f"{odd}.log",
            base_env={"A": odd},
            env={"B": odd},
        )
        assert harness.ended(job).ending == "completed"
        assert json.loads(harness.log(job)) == [str(folder), odd, odd, ["-c", odd, ""]]
        assert [path.name for path in folder.iterdir()] == [f"{odd}.log"]

    def test_setup_runs_between_the_two_environments_and_its_failure_is_logged(
        self, harness: SchedulerHarness
    ) -> None:
        good = harness.submit(
            'echo "$A $B $C $PWD"',
            base_env={"A": "base", "B": "base"},
            setup=('export B="$A-setup" C=setup', "cd /"),
            env={"C": "last"},
        )
        bad = harness.submit("echo ran", setup=("no-such-program x", "true"))
        assert harness.ended(good).ending == "completed"
        assert harness.log(good) == f"base base-setup last {harness.folder}\n"
        assert (harness.ended(bad).ending, harness.ended(bad).exit_code) == ("failed", 127)
        assert harness.log(bad).endswith("job set-up failed with exit 127: no-such-program x\n")

    @pytest.mark.parametrize(
        "change", [{"name": "a b"}, {"nodes": 0}, {"env": {"A;B": ""}}, {"command": ("a\0",)}], ids=str
    )
    def test_a_bad_request_is_refused_and_leaves_nothing(
        self, harness: SchedulerHarness, change: dict[str, Any]
    ) -> None:
        with pytest.raises(Refused):
            harness.client.submit(replace(harness.request(), **change))
        assert not (harness.folder / "jobs").exists()

    def test_a_script_is_previewed_without_a_submission(self, harness: SchedulerHarness) -> None:
        request = harness.request("echo previewed")
        script = harness.client.script(request)
        assert "echo previewed" in script
        assert harness.client.script(request) == script
        assert harness.client.find(request.name) == []
        assert not (harness.folder / "jobs").exists()
