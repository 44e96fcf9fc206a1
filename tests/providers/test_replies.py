"""The clients against what schedulers have really printed, and against clients that misbehave."""

import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from campaign_providers.jobs import Deferred, Refused, Unanswered
from campaign_providers.pbs import replies as pbs
from campaign_providers.slurm import replies as slurm
from tests.providers.bench import Bench, fake_client, is_gone, replying
from tests.providers.recorded import RECORDED
from tests.support.waiting import wait_for

FAILED = "sbatch: error: Batch job submission failed: "
POLICY = FAILED + "Job violates accounting/QOS policy (job submit limit, user's size and/or time limits)"


def replay(case):
    record = RECORDED[case]
    return replying(record["rc"], record["stdout"], record["stderr"])


def summary(info):
    return [value for value in (info.state, info.ending, info.exit_code, info.stuck and "stuck") if value]


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("qstat-running", ["running"]),
        ("qstat-held", ["queued", "stuck"]),
        ("qstat-can-never-run", ["queued", "stuck"]),
        ("qstat-bad-output-dir", ["queued", "stuck"]),
        ("qstat-finished-ok", ["ended", "completed"]),
        ("qstat-finished-exit3", ["ended", "failed", 3]),
        ("qstat-walltime", ["ended", "walltime"]),
        ("qstat-deleted-running", ["ended", "cancelled", 143]),
        ("qstat-deleted-held", ["ended", "cancelled"]),
        ("qstat-dropped", ["ended", "cancelled"]),
        ("qstat-exiting", ["ended", "completed", "queued"]),
        ("qstat-routing", ["running", "queued"]),
        ("qstat-sister-died", ["ended", "node-failure", "ended", "completed"]),
        ("qstat-head-died", ["ended", "node-failure", "ended", "completed"]),
        ("qstat-invalid-json", ["queued", "stuck"]),
        ("qstat-several-text", ["queued", "stuck", "queued", "stuck"]),
        ("qstat-unknown", ["ended"]),
        ("qstat-finished-without-x", ["ended"]),
        ("qstat-outage", ["unknown"]),
        ("qstat-history-off", ["unknown"]),  # for as long as it says nothing else
        ("qstat-numeric-name", ["unknown"]),
        ("qstat-several", ["queued", "stuck", "unknown"]),
    ],
)
def test_pbs_status_from_recorded_replies(tmp_path, monkeypatch, case, expected):
    fake_client(tmp_path, monkeypatch, "qstat", replay(case))
    ids = [word for word in RECORDED[case]["argv"] if word[0].isdigit()]
    infos = Bench("pbs", tmp_path).client.status([job for job in ids if job != "99999"] or ids)
    assert [value for info in infos.values() for value in summary(info)] == expected


@pytest.mark.parametrize(
    ("client", "script", "error"),
    [
        ("qsub", replay("qsub-max-queued"), Deferred),
        ("qsub", replay("qsub-threshold"), Deferred),
        ("qsub", replay("qsub-queue-disabled"), Deferred),
        ("qsub", replay("qsub-outage"), Deferred),
        ("qsub", replay("qsub-unknown-queue"), Refused),
        ("qsub", replay("qsub-unknown-resource"), Refused),
        ("qsub", replay("qsub-over-limit"), Refused),
        ("qsub", replay("qsub-no-destination"), Refused),
        ("qsub", replying(1, err="qsub: End of File"), Unanswered),
        ("qsub", replying(0), Unanswered),
        ("qsub", "kill -9 $$", Unanswered),
        ("sbatch", replying(1, err=f"sbatch: error: AssocMaxSubmitJobLimit\n{POLICY}"), Deferred),
        ("sbatch", replying(1, err=f"sbatch: error: QOSMaxSubmitJobPerUserLimit\n{POLICY}"), Deferred),
        ("sbatch", replying(1, err=f"sbatch: error: QOSMaxWallDurationPerJobLimit\n{POLICY}"), Refused),
        (
            "sbatch",
            replying(1, err=FAILED + "Unable to contact slurm controller (connect failure)"),
            Deferred,
        ),
        ("sbatch", replying(1, err=FAILED + "Resource temporarily unavailable"), Deferred),
        ("sbatch", replying(1, err=FAILED + "Invalid qos specification"), Refused),
        ("sbatch", replying(1, err=FAILED + "Socket timed out on send/recv operation"), Unanswered),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_failed_submission_says_whether_to_try_again(tmp_path, monkeypatch, client, script, error):
    fake_client(tmp_path, monkeypatch, client, script)
    with pytest.raises(error):
        Bench({"qsub": "pbs", "sbatch": "slurm"}[client], tmp_path).submit()


@pytest.mark.parametrize(
    ("kind", "client", "out", "job"),
    [
        ("pbs", "qsub", "note: 3 hours\n12.pbs-01.x.gov\nwarning\n", "12.pbs-01.x.gov"),
        ("slurm", "sbatch", "Hi\n12;c\n", "12"),
    ],
)
def test_the_id_is_found_among_chatter_while_a_daemon_holds_the_pipes(
    tmp_path, monkeypatch, kind, client, out, job
):
    daemon = f"(while [ -e {tmp_path}/fakes/{client} ]; do sleep 0.1; done) &"
    fake_client(tmp_path, monkeypatch, client, f"{daemon} {replying(0, out)}")
    try:
        assert Bench(kind, tmp_path).submit() == job
    finally:
        (tmp_path / "fakes" / client).unlink()


@pytest.mark.parametrize(("kind", "client"), [("pbs", "qsub"), ("slurm", "sbatch")])
def test_a_client_that_hangs_is_killed_with_its_children(tmp_path, monkeypatch, kind, client):
    monkeypatch.setenv("CAMPAIGN_SCHEDULER_TIMEOUT", "0.5")
    fake_client(tmp_path, monkeypatch, client, f"sleep 300 & echo $! >{tmp_path}/pid; wait")
    with pytest.raises(Unanswered, match="did not answer"):
        Bench(kind, tmp_path).submit()
    wait_for(lambda: is_gone((tmp_path / "pid").read_text()), "the client's child to die")


@pytest.mark.parametrize("kind", ["pbs", "slurm"])
def test_without_clients_nothing_is_taken_to_have_ended(tmp_path, monkeypatch, kind):
    (tmp_path / "nodes").write_text("b.x\nb.x\na.x\n")
    job = {"PBS_JOBID": "7", "PBS_NODEFILE": tmp_path / "nodes", "SLURM_JOB_ID": "7"}
    for name, value in (
        job | {"SLURM_JOB_NODELIST": "b.x,a.x", "PATH": tmp_path, "PBS_CONF_FILE": tmp_path}
    ).items():
        monkeypatch.setenv(name, str(value))
    bench = Bench(kind, tmp_path)
    assert bench.info("7").state == "unknown"
    assert vars(bench.client.allocation()) == {"job": "7", "hosts": ("b.x", "a.x"), "deadline": None}
    with pytest.raises(Deferred):
        bench.submit(after="7")
    with pytest.raises((Deferred, Unanswered)):
        bench.client.find("name")
    with pytest.raises((Deferred, Unanswered)):
        bench.client.cancel("7", "name")


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.integers(0, len(RECORDED["qstat-running"]["stdout"])), st.text(max_size=5))
def test_damaged_json_is_read_or_left_out_and_never_ends_a_job(cut, junk):
    whole = RECORDED["qstat-running"]["stdout"]
    for listing in (whole[:cut], whole[:cut] + junk + whole[cut:]):
        assert all(pbs.job_info("1", job).state != "ended" for job in pbs.parse_jobs(listing).values())


def test_a_pbs_deadline_in_the_hour_that_repeats(monkeypatch):
    job = {"Resource_List.walltime": "12:00:00", "stime": "Sun Nov  1 01:30:00 2026"}
    daylight = 1793514600
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "CST6CDT,M3.2.0,M11.1.0")
        time.tzset()
        deadlines = [pbs.deadline(job, start + 5) - start for start in (daylight, daylight + 3600)]
    time.tzset()
    assert deadlines == [12 * 3600] * 2


def test_recorded_pbsnodes_is_counted():
    assert sum(pbs.parse_hosts(RECORDED["pbsnodes"]["stdout"]).values()) == 4
    assert (
        sum(pbs.parse_hosts(RECORDED["pbsnodes"]["stdout"].replace('"free"', '"offline"', 1)).values()) == 3
    )


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ("TIMEOUT|0|0|TimeLimit", ["ended", "walltime"]),
        ("NODE_FAIL|0|0|NodeDown", ["ended", "node-failure"]),
        ("PREEMPTED|15|0|None", ["ended", "preempted", 143]),
        ("COMPLETING|0|0|TimeLimit", ["ended", "walltime"]),
        ("COMPLETING|0|0|None", ["ended"]),
        ("COMPLETING|0|1|None", ["unknown"]),
        ("PENDING|0|0|DependencyNeverSatisfied", ["queued", "stuck"]),
        ("PENDING|0|0|QOSMaxWallDurationPerJobLimit", ["queued", "stuck"]),
        ("PENDING|0|0|QOSMaxJobsPerUserLimit", ["queued"]),
        ("PENDING|0|0|ReqNodeNotAvail, Reserved for maintenance", ["queued"]),
        ("SUSPENDED|0|0|None", ["running"]),
        ("NOVEL|0|0|None", ["unknown"]),
    ],
)
def test_slurm_states(row, expected):
    assert summary(slurm.parse_jobs(f"CLUSTER: c\n5|1|9|N/A|N/A|N/A|{row}|a|b\n")["5"]) == expected


@pytest.mark.parametrize(
    ("partition", "nodes", "hosts", "kept"),
    [
        (None, 2, ["c", "gone", "a", "b"], ["c.x"]),
        (None, 2, ["c", "a", "down"], ["c.x", "down"]),
        (None, 3, ["a", "down"], ["down"]),
        (None, 4, ["a", "down"], []),
        ("other", 1, ["b", "a", "e"], ["a"]),
    ],
)
def test_slurm_exclusions_keep_the_most_important_that_fit(partition, nodes, hosts, kept):
    listing = (
        "a|main*|idle\na|other|idle\nb|main*|allocated\nc.x|main*|mixed\ndown|main*|down*\ne|other|idle\n"
    )
    assert slurm.affordable_exclusions(listing, partition, nodes, hosts) == kept
