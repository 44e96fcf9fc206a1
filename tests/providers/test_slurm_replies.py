"""What Slurm's clients print, across its versions."""

from pathlib import Path

import pytest

from campaign_providers.commands import Reply
from campaign_providers.jobs import Deferred, JobRequest, QueueFull, Refused
from campaign_providers.slurm.directives import sbatch_script
from campaign_providers.slurm.reasons import failure
from campaign_providers.slurm.replies import affordable_size, parse_jobs

FAILED = "sbatch: error: Batch job submission failed: "
POLICY = FAILED + "Job violates accounting/QOS policy (job submit limit, user's size and/or time limits)"


def job(state, reason="None", status="0:0", times="N/A|N/A|N/A"):
    return parse_jobs(f"5|4|100|{times}|{state}|{status}|0|{reason}|name\n")["5"]


def request(**fields):
    return JobRequest(
        "name", ("true",), **{"nodes": 1, "walltime": 3600, **fields}, log=Path("/l"), workdir=Path()
    )


@pytest.mark.parametrize(
    ("status", "code"),
    [("0:0", 0), ("3:0", 3), ("0:9", 137), ("768", 3), ("9", 137), ("", None), ("4294967294", None)],
)
def test_exit_codes_of_old_and_new_versions(status, code):
    assert job("FAILED", status=status).exit_code == code


def test_a_time_means_what_the_state_makes_it():
    def times(state, text="200|300|N/A"):
        info = job(state, times=text)
        assert (info.nodes, info.submitted) == (4, 100)
        return info.expected_start, info.started, info.deadline, info.ended

    assert times("PENDING") == (200, None, None, None)
    assert times("PENDING", "N/A|N/A|N/A") == (None, None, None, None)
    assert times("RUNNING") == (None, 200, 300, None)
    assert times("RUNNING", "200|NONE|N/A") == (None, 200, None, None)
    assert times("COMPLETED") == (None, 200, None, 300)


def test_a_preemption_shows_from_its_warning_on():
    assert not job("RUNNING").preempted
    assert job("RUNNING", times="200|270|250").preempted
    for state, reason in [("COMPLETING", "None"), ("COMPLETING", "TimeLimit"), ("TIMEOUT", "TimeLimit")]:
        assert job(state, reason, times="200|270|250").ending == "preempted"


@pytest.mark.parametrize(
    "reason",
    [
        *("PartitionTimeLimit", "PartitionNodeLimit", "PartitionConfig", "BadConstraints", "MaxMemPerLimit"),
        *("QOSMaxWallDurationPerJobLimit", "AssocMaxGRESPerJob", "QOSMaxBillingMinutesPerJob"),
        *("QOSMaxMemoryPerNode", "AssocMaxCpuPerNode", "QOSMinGRES", "QOSMinCpuNotSatisfied"),
        *("InvalidAccount", "InvalidQOS", "AccountNotAllowed", "QOSNotAllowed", "ReservationDeleted"),
        "Job's QOS not permitted to use this partition (main allows high not normal)",
        "uid 7 not in group permitted to use this partition (main). groups allowed: staff",
        "Reservation ours was deleted",
    ],
)
def test_a_request_that_is_not_allowed_is_blocked_and_stuck(reason):
    info = job("PENDING", reason)
    assert (info.blocked, info.stuck, info.held) == (True, True, False)


@pytest.mark.parametrize(
    "reason",
    [
        *("AssocGrpCPUMinutesLimit", "AssocGrpBillingMinutes", "AssocGrpGRESMinutes", "AssocGrpWallLimit"),
        *("QOSGrpCPUMinutesLimit", "QOSGrpNodeMinutes", "QOSGrpWallLimit"),
    ],
)
def test_a_spent_allocation_blocks_a_job_that_no_new_one_would_replace(reason):
    info = job("PENDING", reason)
    assert (info.blocked, info.stuck) == (True, False)


@pytest.mark.parametrize(
    "reason",
    [
        *("Priority", "Resources", "Dependency", "Reservation", "PartitionDown", "QOSUsageThreshold"),
        *("AssocMaxJobsLimit", "QOSMaxJobsPerUserLimit", "QOSMaxNodePerUserLimit", "MaxGRESPerAccount"),
        *("AssocGrpNodeLimit", "AssocGrpCPURunMinutesLimit", "QOSGrpNodeRunMinutes", "MaxCpuRunMinsPerUser"),
        "ReqNodeNotAvail, Reserved for maintenance",
        "ReqNodeNotAvail, UnavailableNodes:holden[1-4]",
        "Nodes required for job are DOWN, DRAINED or reserved for jobs in higher priority partitions",
    ],
)
def test_a_wait_that_passes_is_neither(reason):
    info = job("PENDING", reason)
    assert (info.blocked, info.stuck) == (False, False)


@pytest.mark.parametrize(
    ("said", "error"),
    [
        (f"sbatch: error: AssocGrpCPUMinutesLimit\n{POLICY}", Deferred),
        (f"sbatch: error: QOSGrpSubmitJobsLimit\n{POLICY}", QueueFull),
        (f"sbatch: Welcome to the cluster\n{POLICY}", Deferred),
        (f"sbatch: error: QOSMaxNodePerJobLimit\n{POLICY}", Refused),
        (f"sbatch: error: QOSGrpNodeLimit\n{POLICY}", Refused),
        (FAILED + "Rate limit exceeded, please retry later", Deferred),
        (FAILED + "Required node not available (down, drained or reserved)", Deferred),
        (FAILED + "Required partition not available (inactive or drain)", Deferred),
        (FAILED + "Incompatible versions of client and server code", Deferred),
        (f"sbatch: error: the project's balance is too low\n{FAILED}Unspecified error", Deferred),
        (FAILED + "Invalid account or account/partition combination specified", Refused),
        (FAILED + "Invalid time-min specification (exceeds job's time or other limits)", Refused),
    ],
)
def test_refusals_that_may_pass_are_told_from_those_that_will_not(said, error):
    assert type(failure(Reply("sbatch", 1, "", said + "\n"))) is error


@pytest.mark.parametrize(
    ("states", "exclude", "size"),
    [
        ("idle idle idle idle idle", (), 4),
        ("idle allocated idle down*", (), 3),
        ("idle idle idle down*", ("n3",), 3),
        ("idle idle idle down*", ("n0",), 2),
        ("drained drained drained drained", (), 4),
        ("", (), 4),
    ],
)
def test_a_jobs_size_follows_the_nodes_in_service(states, exclude, size):
    listing = "".join(f"n{number}|main*|{state}\n" for number, state in enumerate(states.split()))
    assert affordable_size(listing, None, request(nodes=4, fewest_nodes=2, exclude=exclude)) == size


def test_a_least_walltime_is_asked_for_only_below_the_walltime():
    assert "#SBATCH --time-min=00:11:00\n" in sbatch_script(request(min_walltime=601))
    assert "--time-min" not in sbatch_script(request(min_walltime=7200)) + sbatch_script(request())
