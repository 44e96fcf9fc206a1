import re
import tomllib
import tracemalloc
from importlib.resources import files

import pytest

from campaign.base.diagnosis import Cause
from campaign.logs.kinds import Kind
from campaign.logs.literals import required_literals
from campaign.logs.reader import LogReader
from campaign.logs.table import built_in_rules
from campaign.spec.stage import Signature

HOSTS = ["a1.site", "a2.site", "a3.site", "a4.site"]
STEPS = "step=1 loss=3\nstep=2 loss=2\n"
MORE_STEPS = "step=3 loss=2\nstep=4 loss=2\n"
TRACEBACK = 'Traceback (most recent call last):\n  File "train.py", line 1, in <module>\n'
ECC = "RuntimeError: CUDA error: uncorrectable ECC error encountered\n"
OOM = TRACEBACK + "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB\n"
ZIP = "RuntimeError: PytorchStreamReader failed reading zip archive: failed finding central directory\n"
DCP = "torch.distributed.checkpoint.api.CheckpointException: CheckpointException ranks:dict_keys([0])\n"
LOST = "RuntimeError: [gloo/transport/tcp/pair.cc:553] Connection closed by peer [10.0.0.2]:24726\n"


def read(log, hosts=HOSTS, **options):
    reader = LogReader(hosts, **options)
    reader.feed(log.encode())
    return reader


@pytest.mark.parametrize(
    ("log", "exit_code", "cause"),
    [
        ("", 0, Cause.NONE),
        ("", None, Cause.NONE),
        (STEPS, 75, Cause.NONE),
        ("", 3, Cause.UNEXPLAINED),
        (STEPS, 124, Cause.UNEXPLAINED),
        (STEPS, 143, Cause.UNEXPLAINED),
        ("a2: rank 1 died from signal 11\n", 143, Cause.UNEXPLAINED),
        ("a2: rank 1 died from signal 6\n", 143, Cause.LONE_RANK),
        ("bash: line 1: trian: command not found\n", 127, Cause.SOFTWARE),
        ("job.sh: line 3: module: command not found\n", 0, Cause.NONE),
        ("job.sh: line 3: module: command not found\n", 124, Cause.UNEXPLAINED),
        (STEPS + "Exception in thread T:\n" + TRACEBACK + "KeyError: 1\n", 0, Cause.NONE),
        ("train.py: error: unrecognized arguments: --x\n", 2, Cause.SOFTWARE),
        (TRACEBACK + "ValueError: no\n", 0, Cause.SOFTWARE),
        (TRACEBACK + "ValueError: no\n" + STEPS, 0, Cause.NONE),
        (TRACEBACK + "ValueError: no\nTraining completed\n", 0, Cause.NONE),
        (STEPS + "Exception ignored in: <f>\n" + TRACEBACK + "OSError: closed\n", 0, Cause.NONE),
        (STEPS + "WARNING: upload failed: TimeoutError: slow\n", 0, Cause.NONE),
        (STEPS + "Error: could not reach the tracker\n", 0, Cause.NONE),
        (STEPS + "[rank1]: " + ECC + MORE_STEPS, 1, Cause.UNEXPLAINED),
        (STEPS + "[rank1]: " + ECC + "step=3 loss=2\n", 1, Cause.BAD_HOST),
        ("".join(f"[rank{rank}]: {ECC}" for rank in range(3)), 1, Cause.UNEXPLAINED),
        (STEPS + "step=3 loss=nan\n", 0, Cause.DIVERGED),
        ("step=0 loss=nan\n" + STEPS, 0, Cause.NONE),
        ("OSError: [Errno 122] Disk quota exceeded\n", 1, Cause.QUOTA),
        ("OSError: [Errno 28] No space left on device: '/dev/shm/x'\n", 1, Cause.SOFTWARE),
        ("campaign.train.CheckpointUnreadable: step-5 is torn\n", 1, Cause.BAD_CHECKPOINT),
        (TRACEBACK + ZIP, 1, Cause.BAD_CHECKPOINT),
        (TRACEBACK + DCP, 1, Cause.BAD_CHECKPOINT),
        (TRACEBACK + DCP + "OSError: [Errno 5] Input/output error\n", 1, Cause.STORAGE),
        (TRACEBACK + DCP + "RuntimeError: Missing key in checkpoint state_dict: w.\n", 1, Cause.SOFTWARE),
        ("Saving checkpoint\n" + TRACEBACK + DCP, 1, Cause.STORAGE),
        (STEPS + TRACEBACK + ZIP, 1, Cause.STORAGE),
        ("Loaded checkpoint step-5\n" + TRACEBACK + ZIP, 1, Cause.STORAGE),
        ("Caught RuntimeError in DataLoader worker process 0.\n" + ZIP, 1, Cause.STORAGE),
        ("=>> PBS: job killed: walltime 48 exceeded limit 30\n" + LOST, 143, Cause.WALLTIME),
        ("*** JOB 5 ON a1 CANCELLED AT 2031 DUE TO PREEMPTION ***\n", 143, Cause.PREEMPTED),
    ],
)
def test_cause(log, exit_code, cause):
    assert read(log).diagnose(exit_code).cause is cause


def test_the_reason_quotes_the_error_and_not_its_fallout():
    error = "ModuleNotFoundError: No module named 'x'"
    diagnosis = read(f"{LOST}{TRACEBACK}{error}\n{TRACEBACK}errors.ChildFailedError:\n").diagnose(1)
    assert error in diagnosis.reason
    assert (diagnosis.evidence[0], diagnosis.blame) == (error, ())


def test_attribution_names_the_host_of_an_unlabelled_error():
    reader = read(STEPS + ECC + LOST, ranks_per_node=2)
    assert reader.diagnose(1).blame == ()
    reader.attribute(5, ECC)
    reader.attribute(0, LOST)
    assert reader.diagnose(1).blame == ("a3.site",)


def test_a_failed_ranks_last_error_counts_although_others_went_on():
    tail = TRACEBACK + "KeyError: 'x'\n"
    reader = read(tail + STEPS + MORE_STEPS)
    reader.attribute(1, tail)
    assert "KeyError: 'x'" in reader.diagnose(1).reason


@pytest.mark.parametrize(("signalled", "later"), [(True, 0), (False, 600)])
def test_an_error_that_its_rank_outlived_is_not_its_last_word(signalled, later):
    reader = read(OOM + STEPS)
    reader.feed(MORE_STEPS.encode(), now=later)
    assert not reader.attribute(1, OOM, signalled)
    assert reader.diagnose(137).cause is Cause.UNEXPLAINED


def test_a_victims_old_error_does_not_hide_the_rank_that_was_killed():
    reader = read(f"{OOM}{STEPS}a2: rank 1 died from signal 9\n{TRACEBACK}{LOST}")
    assert reader.attribute(0, OOM + TRACEBACK + LOST)
    assert reader.diagnose(137).blame == ("a2.site",)


def test_collectives_outlive_an_error_where_no_step_is_logged():
    reader = read(OOM)
    reader.feed(b"a2: rank 1 died from signal 9\n", now=600)
    assert reader.diagnose(137).cause is Cause.SOFTWARE
    reader.outlive(before=590)
    assert reader.diagnose(137).blame == ("a2.site",)


def test_a_lost_peer_is_blamed_only_if_it_reported_nothing():
    addresses = {"10.0.0.2": "a2"}
    assert read(f"[rank0]: {LOST}", addresses=addresses).diagnose(1).blame == ("a2.site",)
    assert read(f"[rank0]: {LOST}[rank1]: {LOST}", addresses=addresses).diagnose(1).blame == ()


@pytest.mark.parametrize(
    ("log", "blame"),
    [
        (f"[rank0]: {DCP}[rank0]: Traceback (most recent call last): (RANK 2)\n[rank0]: {ECC}", ("a3.site",)),
        (f"[rank0]: rank 2 reported {ECC}", ()),
        ("[rank0]: the GPU of a2 has fallen off the bus\n", ()),
        ("[rank1]: the GPU of a2 has fallen off the bus\n", ("a2.site",)),
        (f"[train] Rank 2 on a3 failed with {ECC}", ("a3.site",)),
        (f"[rank1]:[E] [PG ID 4 Rank 0] watchdog thread terminated with {ECC}", ("a2.site",)),
    ],
)
def test_a_rank_that_passes_on_anothers_error_is_not_blamed(log, blame):
    assert read(log).diagnose(1).blame == blame


def test_without_hosts_the_log_names_the_culprit():
    log = "ping failed on x1c0: No reply from x2c0.mgmt.site after 87s\n"
    assert read(log, hosts=()).diagnose(1).blame == ("x2c0",)
    assert read(log).diagnose(1).blame == ()


def test_diagnosing_in_the_middle_of_a_line_changes_nothing():
    reader = read("srun: error: Node failure on a1")
    assert reader.diagnose(1).blame == ("a1.site",)
    reader.feed(b"7\n")
    assert reader.diagnose(1).blame == ()


@pytest.mark.parametrize(
    ("pattern", "scope", "blame"),
    [
        (r"PUMP failed on (?P<host>\S+)", "hardware", ("a2.site",)),
        (r"(?i)pump FAILED.*rank (?P<rank>\w+)", "fabric", ("a4.site",)),
        (r"(PUMP|FAN)\s", "storage", ()),
        (r"PUMP (?P<rank>\w+)", "hardware", ()),
    ],
)
def test_a_users_signature(pattern, scope, blame):
    reader = read("PUMP failed on a2 for rank 3\n", signatures=[Signature(pattern=pattern, scope=scope)])
    assert (reader.diagnose(1).scope, reader.diagnose(1).blame) == (scope, blame)


def test_a_users_signature_silences_a_built_in_one():
    assert read(ECC, signatures=[Signature(pattern="ECC", scope="none")]).diagnose(0).cause is Cause.NONE


def test_an_endless_line_takes_bounded_memory_and_keeps_its_end():
    reader, chunk = read(""), b"." * 100_000
    tracemalloc.start()
    for _ in range(200):
        reader.feed(chunk)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    reader.feed(b" Disk quota exceeded")
    assert peak < 2_000_000
    assert "Disk quota exceeded" in reader.diagnose(1).reason


@pytest.mark.parametrize(
    ("pattern", "literals"),
    [
        (r"abc?d", ("ab",)),
        (r"a\.b(xxxx|y)c|de+", ("a.b", "de")),
        (r"[|(]ab\d{2,}", ("ab",)),
        (r"ab|\d", ()),
        (r"(?x) a b", ()),
    ],
)
def test_required_literals(pattern, literals):
    assert required_literals(pattern) == literals


def test_every_built_in_pattern_has_text_that_ordinary_lines_lack():
    ordinary = (
        "[2031-03-02 04:11:52] INFO step: 10 loss: 2.6 grad_norm: 0.2 the checkpoint of the training run"
    )
    for rule in built_in_rules():
        re.compile(rule.pattern)
        assert rule.literals, rule.pattern
        assert rule.kind is Kind.HARMLESS or not any(text in ordinary for text in rule.literals), rule.pattern


def flood(ranks, count):
    line = "RuntimeError: Timed out waiting 9000ms for recv operation to complete"
    return "".join(f"[rank{ranks[n % len(ranks)]}]: {line}\n" for n in range(count))


def test_a_flood_of_timeouts_does_not_hide_the_one_device_error_in_it():
    log = flood([0, 1, 3], 60_000) + f"[rank2]: {ECC}" + flood([0, 1, 3], 5_000)
    assert read(STEPS + log).diagnose(1).blame == ("a3.site",)


def test_a_host_whose_line_a_flood_may_have_swallowed_is_not_blamed_for_its_silence():
    assert read(STEPS + flood([0, 1, 3], 30)).diagnose(1).blame == ("a3.site",)
    log = flood([0, 1, 3], 60_000) + flood([2], 1) + flood([0, 1, 3], 5_000)
    assert read(STEPS + log).diagnose(1).blame == ()


@pytest.mark.parametrize(
    ("log", "blame"),
    [
        (f"gpu1: {ECC}", ("gpu1",)),  # pdsh's label
        (f"[rank3]: gpu1: {ECC}", ("gpu3",)),
        (f"error on gpu1: {ECC}", ()),
        (f"[rank3]: error on gpu1: {ECC}", ()),
        (f"[rank3]: error on GPU1: {ECC}", ("gpu3",)),
        (f"[rank3]: [rollout] ERROR {ECC}", ("gpu3",)),
    ],
)
def test_hosts_that_are_named_like_devices(log, blame):
    assert read(log, hosts=["gpu0", "gpu1", "gpu2", "gpu3"]).diagnose(1).blame == blame


def test_the_signatures_that_the_first_release_reads_use_nothing_newer():
    """Its running jobs read that folder, and fail on a kind or a placeholder that they do not know."""
    newer = {Kind.DISK_FULL, Kind.ABORT, Kind.ABORT_HINT, Kind.SUMMARY_RANK}
    assert len(Kind) - len(newer) == 40, "add the new kind to `newer`"
    placeholders = {"<HOST>", "<HOSTS>", "<REPORTER>", "<RANK>", "<RANKS>", "<CODE>", "<SIGNAL>"}
    for file in (files("campaign.logs") / "signatures").iterdir():
        text = file.read_text("utf-8")
        assert all(newer.isdisjoint(program) for program in tomllib.loads(text).values())
        assert set(re.findall("<[A-Z]+>", text)) <= placeholders
