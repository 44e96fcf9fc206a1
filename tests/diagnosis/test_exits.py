"""The log's diagnosis, merged with how the ranks ended."""

import pytest

from campaign.base.diagnosis import Cause, Diagnosis
from campaign.logs.reader import LogReader
from campaign.policy.diagnose import Observations, RankExit, diagnose
from campaign.spec.stage import Signature

NOTHING = Diagnosis("software", Cause.UNEXPLAINED, "")


def after(*exits, **more):
    endings = [RankExit(host, "abc".index(host), status, stderr) for host, status, stderr in exits]
    return diagnose(Observations("abc", 3, NOTHING, endings, **more))


def test_a_users_signature_marks_a_rank_as_a_victim():
    exits = ("a", -6, "mesh: peer went away\n"), ("b", -9, "")
    assert after(*exits).blame == ()
    assert after(*exits, signatures=[Signature(pattern="peer went away", scope="fabric")]).blame == ("b",)


def test_a_users_signature_silences_a_timeout():
    ending = ("a", -6, "cache: Timed out waiting 50ms for a slot\n")
    assert after(ending).blame == ()
    assert after(ending, signatures=[Signature(pattern="^cache: ", scope="none")]).blame == ("a",)


@pytest.mark.parametrize(
    ("message", "disk_full"),
    [
        ("OSError: [Errno 28] No space left on device", True),
        ("sqlite3.OperationalError: database or disk is full", True),
        ("OSError: [Errno 122] Disk quota exceeded", False),
    ],
)
def test_a_full_disk_is_told_from_a_spent_quota(message, disk_full):
    reader = LogReader()
    reader.feed(message.encode())
    found = reader.diagnose(1)
    assert (found.cause, found.disk_full, found.quote) == (Cause.QUOTA, disk_full, message)


def live(log, *exits, per_node=1):
    """As the supervisor does: the whole log, then each failed rank's own stderr."""
    reader = LogReader("abc", per_node)
    reader.feed(log.encode())
    endings = []
    for host, status, stderr in exits:
        rank = "abc".index(host)
        current = reader.attribute(rank, stderr, status < 0, host)
        endings.append(RankExit(host, rank, status, stderr if current else ""))
    code = 128 - exits[0][1] if exits[0][1] < 0 else exits[0][1]
    return diagnose(Observations("abc", 3, reader.diagnose(code), endings))


STEPS = "step=1 loss=3\nstep=2 loss=2\nstep=3 loss=2\n"
LOST = "RuntimeError: [gloo/transport/tcp/pair.cc:553] Connection closed by peer [10.0.0.2]:24726\n"
ECC = "RuntimeError: CUDA error: uncorrectable ECC error encountered\n"
DUMP = 'Fatal Python error: Aborted\n\nCurrent thread 0x7f (most recent call first):\n  File "t.py", line 1\n'


@pytest.mark.parametrize("victim_first", [False, True])
@pytest.mark.parametrize(
    ("stderr", "cause"),
    [
        ("", Cause.LONE_RANK),
        (DUMP, Cause.LONE_RANK),
        ("UserWarning: failed to pin memory\n", Cause.LONE_RANK),
        ("terminate called without an active exception\n", Cause.SOFTWARE),
        ("shardlib: inconsistent index for block 77\n", Cause.SOFTWARE),
        ("shardlib: inconsistent index for block 77\n" + DUMP, Cause.SOFTWARE),
        ("F0302 04:12:09.1 7 x.cc:5] Check failed: ok: CUDA_ERROR_ECC_UNCORRECTABLE\n", Cause.BAD_HOST),
    ],
)
def test_an_abort_counts_against_its_host_only_without_a_message_of_the_programs(stderr, cause, victim_first):
    exits = [("b", -6, stderr), ("a", 1, LOST)]
    found = live(STEPS + stderr + LOST, *(exits[::-1] if victim_first else exits))
    assert (found.cause, found.blame) == (cause, () if cause is Cause.SOFTWARE else ("b",))


@pytest.mark.parametrize("old", ["plugin: unable to register\n", "FATAL: no telemetry\n"])
def test_a_complaint_from_before_the_last_steps_is_not_an_aborts_message(old):
    assert live(old + STEPS, ("b", -6, old)).blame == ("b",)


def test_a_wrapper_that_starts_the_ranks_is_placed_by_its_host_and_not_its_number():
    assert live(STEPS + ECC, ("b", 1, ECC), per_node=4).blame == ("b",)


@pytest.mark.parametrize("on_stderr", [False, True])
def test_a_sample_does_not_turn_a_kill_into_a_device_fault(on_stderr):
    text = f"I got this:\n{ECC}Try another GPU.\n"  # the tail of stderr may have lost the title
    found = live(f"{STEPS}Sample completion:\n{text}", ("b", -9, text if on_stderr else ""))
    assert (found.cause, found.blame) == (Cause.LONE_RANK, ("b",))


def test_an_error_on_a_failed_ranks_stderr_counts_although_a_sample_came_just_before():
    found = live(f"{STEPS}Sample completion:\nOnce upon a time\n{ECC}", ("b", 1, ECC))
    assert (found.cause, found.blame) == (Cause.BAD_HOST, ("b",))
