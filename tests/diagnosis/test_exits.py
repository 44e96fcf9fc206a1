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
