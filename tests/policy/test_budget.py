"""How long jobs may be within a budget, as pure decisions."""

import random
from dataclasses import replace

import pytest

from campaign.policy.budget import (
    Cap,
    Charge,
    Grant,
    exhausted_cap,
    grant,
    job_sizes,
    seconds_allowed,
    surplus,
)
from campaign.spec.site import Queue, Site
from campaign.spec.stage import Stage

HOUR = 3600


def sizes_of(caps, name="a", scheduler="slurm", excluded=0, queue=None, chaining=True, **keys):
    site = Site(scheduler=scheduler, queues={"q": queue} if queue else {}, chaining=chaining)
    return job_sizes(Stage(name=name, site=site, **{"walltime": 12 * HOUR, **keys}), caps, excluded)


def spent(hours, stage="a", nodes=1):
    return Charge(stage, 1, nodes, "ended", hours * HOUR)


def test_the_last_job_is_cut_to_whole_minutes_and_leaves_room_for_a_standby():
    caps = [Cap(None, 1000 * HOUR)]
    sizes = sizes_of(caps, nodes=8, spares=2)
    assert grant(sizes, caps, [], {}) == Grant(10, 12 * HOUR)
    before = spent(94.999, nodes=10)
    last = grant(sizes, caps, [before], {})
    assert last == Grant(10, 5 * HOUR - 120)
    running = Charge("a", 2, 10, "running", 0, last.walltime)
    assert grant(sizes, caps, [before, running], {}) == Grant(10, 120, standby=True)
    assert exhausted_cap(sizes, caps, [before, running]) is None
    assert exhausted_cap(sizes, caps, [before, spent(4.8, nodes=10)]) == caps[0]


def test_no_job_is_shorter_than_its_queue_takes_or_than_twice_its_grace():
    caps = [Cap(None, 100 * HOUR)]
    for keys in ({"queue": Queue(min_walltime=HOUR)}, {"grace": 1790}):
        sizes = sizes_of(caps, **keys)
        assert exhausted_cap(sizes, caps, [spent(99.1)]) == caps[0]
        assert grant(sizes, caps, [spent(99.1)], {}) is None
        assert grant(sizes, caps, [spent(98.9)], {}).walltime >= HOUR


def test_nodes_for_excluded_hosts_count_where_the_scheduler_adds_them():
    caps = [Cap(None, 60 * HOUR)]
    on_pbs, on_slurm = (sizes_of(caps, scheduler=each, excluded=2, nodes=10) for each in ("pbs", "slurm"))
    assert (on_pbs.nodes, on_slurm.nodes) == (12, 10)
    assert 4.9 * HOUR < grant(on_pbs, caps, [], {}).walltime <= 5 * HOUR


def test_a_short_stage_goes_before_a_successor_and_keeps_its_share_beside_a_long_one():
    caps = [Cap(None, 20 * HOUR)]
    long, short = sizes_of(caps), sizes_of(caps, "b", walltime=HOUR)
    chain = [Charge("a", 1, 1, "running", 0, 12 * HOUR), Charge("a", 2, 1, "queued", 0, 8 * HOUR, behind=1)]
    assert grant(short, caps, chain, {}) == Grant(1, HOUR)
    assert surplus(caps, [*chain, Charge("b", 1, 1, "queued", 0, HOUR)]) == [chain[1]]
    assert 8.9 * HOUR < grant(long, caps, [spent(10)], {"b": HOUR}).walltime <= 9 * HOUR
    assert 4.9 * HOUR < grant(long, caps, [spent(10)], {"b": 99 * HOUR}).walltime <= 5 * HOUR


def test_a_stages_budget_covers_its_runs_per_checkpoint_and_no_other_stage():
    caps = [Cap("eval", HOUR)]
    charges = [spent(0.99, "eval@100"), spent(50, "train")]
    assert exhausted_cap(sizes_of(caps, "eval@200"), caps, charges) == caps[0]
    assert exhausted_cap(sizes_of(caps, "train"), caps, charges) is None


def test_running_jobs_share_what_a_lowered_budget_leaves():
    own, brief = Charge("a", 1, 2, "running", 100, 900), Charge("b", 1, 3, "running", 100, 10)
    assert seconds_allowed(own, [Cap(None, 730)], [own, brief]) == 100
    assert seconds_allowed(own, [Cap(None, 525)], [own, brief]) == 5
    assert seconds_allowed(own, [Cap(None, 1)], [own, brief]) == 0


class SimulatedQueue:
    """Stages side by side. A job may die at any moment, or hang until its walltime."""

    def __init__(self, seed):
        self.random = rng = random.Random(seed)
        names = "abcd"[: rng.randint(1, 4)]
        self.caps = [Cap(None, rng.uniform(1, 400) * HOUR)]
        self.caps += [Cap(name, rng.uniform(1, 200) * HOUR) for name in names if rng.random() < 0.3]
        self.sizes = {
            name: sizes_of(
                self.caps,
                name,
                rng.choice(["slurm", "pbs", "local"]),
                excluded=rng.randint(0, 2),
                queue=Queue(min_walltime=rng.choice([0, 300])),
                chaining=rng.random() < 0.8,
                nodes=rng.randint(1, 8),
                spares=rng.randint(0, 2),
                walltime=rng.uniform(0.5, 12) * HOUR,
            )
            for name in names
        }
        self.wanted = {name: rng.randint(1, 4) for name in names}
        self.work = {name: rng.choice([0.1, 5, 1000]) * HOUR for name in names}
        self.jobs, self.standbys, self.slots = [], set(), 0

    def live(self, name):
        return [job for job in self.jobs if job.stage == name and job.phase != "ended"]

    def keep(self, jobs):
        self.jobs = []
        for job in jobs:
            self.jobs.append(replace(job, behind=len(self.live(job.stage))))

    def submit(self):
        """Several processes decide on the same view and claim at once. What does not fit is withdrawn."""
        unfinished = [name for name, left in self.work.items() if left > 0]
        claims = []
        for name in self.random.sample(unfinished, self.random.randint(0, len(unfinished))):
            sizes = self.sizes[name]
            idle = [other for other in unfinished if other != name and not self.live(other)]
            rivals = {other: self.sizes[other].nodes * self.sizes[other].full for other in idle}
            offer = grant(sizes, self.caps, self.jobs, rivals)
            if offer and len(self.live(name)) < self.wanted[name]:
                assert offer.walltime % sizes.step == 0
                assert offer.standby or sizes.useful <= offer.walltime <= sizes.full
                self.slots += 1
                claims.append(Charge(name, self.slots, offer.nodes, "queued", 0, offer.walltime))
                self.standbys |= {self.slots} if offer.standby else set()
        self.keep([*self.jobs, *claims])
        extra = surplus(self.caps, self.jobs)
        if len(claims) == 1:
            assert all(job.is_successor and job.slot != self.slots for job in extra)
        self.keep([job for job in self.jobs if job not in extra])

    def advance(self):
        seconds, after = self.random.uniform(0, 6) * HOUR, []
        for job in self.jobs:
            if job.phase == "running":
                assert seconds_allowed(job, self.caps, self.jobs) >= job.seconds_left - 1e-3
                ran = min(seconds, job.seconds_left)
                self.work[job.stage] -= 0 if job.slot in self.standbys else ran
                job = replace(job, seconds=job.seconds + ran, seconds_left=job.seconds_left - ran)
                if not job.seconds_left or self.work[job.stage] <= 0 or self.random.random() < 0.2:
                    job = replace(job, phase="ended", seconds_left=0)
            elif job.phase == "queued" and not job.behind and self.random.random() < 0.7:
                job = replace(job, phase="running")
            after.append(job)
        self.keep([job for job in after if job.phase != "queued" or self.work[job.stage] > 0])

    def has_settled(self):
        return all(
            not self.live(name) and (left <= 0 or exhausted_cap(self.sizes[name], self.caps, self.jobs))
            for name, left in self.work.items()
        )


@pytest.mark.parametrize("first_seed", range(0, 200, 50))
def test_no_budget_is_passed_and_no_stage_waits_for_ever(first_seed):
    ran_out = 0
    for seed in range(first_seed, first_seed + 50):
        queue = SimulatedQueue(seed)
        for _ in range(2000):
            queue.submit()
            queue.advance()
            assert all(cap.spent(queue.jobs) <= cap.node_seconds + 1e-3 for cap in queue.caps), seed
            if queue.has_settled():
                break
        assert queue.has_settled(), seed
        ran_out += any(left > 0 for left in queue.work.values())
    assert ran_out > 10
