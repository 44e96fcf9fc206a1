"""What a PBS job's attributes say of its prospects and its times."""

import time

import pytest

from campaign_providers.pbs import replies
from tests.providers.recorded import RECORDED


def recorded(case):
    (job,) = replies.parse_jobs(RECORDED[case]["stdout"]).values()
    return replies.job_info(job["id"], job)


@pytest.mark.parametrize(
    ("case", "blocked"),
    [("qstat-can-never-run", True), ("qstat-bad-output-dir", False), ("qstat-held", False)],
)
def test_recorded_jobs_that_wait_in_vain_are_blocked(case, blocked):
    info = recorded(case)
    assert (info.blocked, info.started, info.deadline) == (blocked, None, None)


@pytest.mark.parametrize(
    ("comment", "blocked"),
    [
        ("Can Never Run: Insufficient amount of resource: ngpus (R: 8 A: 4 T: 4)", True),
        ("Not Running: PBS Error: No active allocation found for project P and resource aurora", True),
        ("Not Running: PBS Error: project P has a negative balance", True),
        ("Not Running: the allocation of P has expired", True),
        ("Not Running: Insufficient amount of resource: ncpus (R: 8 A: 4 T: 16)", False),
        ("Not Running: User has reached queue debug running job limit.", False),
        ("Not Running: Job would conflict with reservation or top job", False),
        ("Not Running: Queue not started.", False),
    ],
)
def test_only_what_waiting_will_not_lift_blocks_a_job(comment, blocked):
    assert replies.job_info("1", {"job_state": "Q", "comment": comment}).blocked is blocked


def test_the_estimate_is_read_from_json_and_from_text():
    start = int(time.time()) + 7200
    when = time.ctime(start)
    for listing in (
        f'{{"Jobs": {{"1.s": {{"job_state": "Q", "estimated": {{"start_time": "{when}"}}}}}}}}',
        f"Job Id: 1.s\n    job_state = Q\n    estimated.start_time = {when}\n",
    ):
        assert replies.job_info("1.s", replies.parse_jobs(listing)["1"]).expected_start == start


def test_a_walltime_cut_to_less_than_was_used_gives_a_deadline_that_has_passed():
    now = int(time.time())
    job = {
        "stime": time.ctime(now - 7200),
        "Resource_List.walltime": "01:00:00",
        "resources_used.walltime": "01:59:00",
    }
    assert replies.deadline(job, now) == now - 3600
