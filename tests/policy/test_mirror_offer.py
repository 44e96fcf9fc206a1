"""When a job lets an attempt resume from the mirror, and when that counts as progress."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from campaign.base.diagnosis import Cause
from campaign.job.mirror_offer import MirrorOffer
from campaign.journal.events import CheckpointCommitted, RollbackOrdered
from campaign.journal.history import AttemptRecord, Generation, Rollback
from campaign.journal.progress_rule import is_progress, snapshot_is_progress
from campaign.policy.mirror import may_exhaust_memory

FIRST = AttemptRecord(
    1, 1, 1, 1, "job", ("a", "b"), 0, 0, can=("mirror", "save"), ended=100, cause=Cause.BAD_HOST, step=50
)
SECOND = replace(FIRST, number=2, resumed_from=40, from_mirror=True, step=90)


def rollback(attempt, host=None):
    event = RollbackOrdered(
        step=5, trusted=4, to_step=4, reason="", origin_step=5, host=host, replay=False, skip=None
    )
    return Rollback(event, (), attempt)


def offered(*attempts, generation=None, revision=1, nodes=2, doubted=False):
    """What the attempt after these is offered. The keywords hold from the end of the last."""
    told = []
    offer = MirrorOffer(SimpleNamespace(connected=set, tell=lambda _, request: told.append(request)))
    for count, attempt in enumerate(attempts, 1):
        now = (generation or Generation(), revision, nodes, doubted)
        history, version, size, doubt = now if count == len(attempts) else (Generation(), 1, 2, False)
        offer.note_end(attempt.number, doubt)
        run = SimpleNamespace(
            attempts=attempts[:count], generation=history, version=SimpleNamespace(revision=version)
        )
        run.stage = SimpleNamespace(checkpoints=SimpleNamespace(on_failure=True))
        since = offer.decide(run, size)
    assert told[-1] == {"do": "drop", "before": since or attempts[-1].number + 1}
    return since


def test_the_offer_reaches_back_to_the_attempt_that_began_from_a_checkpoint():
    lost_in_the_load = replace(FIRST, number=2, can=(), step=None)
    assert offered(FIRST) == offered(FIRST, SECOND) == offered(FIRST, lost_in_the_load) == 1
    assert offered(FIRST, replace(SECOND, from_mirror=False)) == 2
    assert offered(FIRST, SECOND, generation=Generation(rollbacks=(rollback(0),))) == 1


@pytest.mark.parametrize(
    ("last", "keywords", "why"),
    [
        ({}, {"generation": Generation(rollbacks=(rollback(2),))}, "rolled back"),
        ({"cause": Cause.DIVERGED}, {}, "rolled back"),
        ({}, {"generation": Generation(open_replay=rollback(0))}, "replayed"),
        ({}, {"doubted": True}, "the guard doubted"),
        ({}, {"generation": Generation(rollbacks=(rollback(0, "b"),))}, "b is suspected"),
        ({}, {"revision": 2}, "updated"),
        ({}, {"nodes": 1}, "on 1 of 2 nodes"),
        ({"cause": Cause.SOFTWARE, "step": 50}, {}, "got no further"),
        ({"cause": Cause.LONE_RANK, "step": None, "can": ()}, {}, "got no further"),
    ],
)
def test_a_refusal_is_logged(caplog, last, keywords, why):
    with caplog.at_level("INFO", "campaign"):
        assert offered(FIRST, replace(SECOND, **last), **keywords) is None
    assert why in caplog.text


def test_what_was_refused_once_is_never_offered_again():
    never_loaded = replace(FIRST, number=2, can=(), step=None)
    assert offered(replace(FIRST, cause=Cause.DIVERGED), never_loaded) is None


def test_only_a_long_way_by_the_mirror_is_progress():
    assert not snapshot_is_progress([FIRST, SECOND], 60)
    assert snapshot_is_progress([FIRST, SECOND], 140)
    assert snapshot_is_progress([FIRST, replace(SECOND, trained_for=900)], 41)
    from_the_checkpoint_again = replace(FIRST, number=3, trained_for=900)
    assert not snapshot_is_progress([FIRST, SECOND, from_the_checkpoint_again], 40)
    commit = CheckpointCommitted(step=42, path="step-42", time=10)
    assert not is_progress(SECOND, commit, [21, 42], ())
    assert is_progress(replace(SECOND, from_mirror=False), commit, [40, 42], ())


def test_a_mirror_is_given_up_by_default_once_two_attempts_die_at_one_step():
    killed = [replace(each, cause=Cause.LONE_RANK) for each in (FIRST, SECOND)]
    alike = [killed[0], replace(killed[1], step=FIRST.step)]
    assert [may_exhaust_memory(each, 1) for each in (killed, alike, [FIRST, alike[1]])] == [
        False,
        True,
        False,
    ]
    assert not may_exhaust_memory(alike, 2)
