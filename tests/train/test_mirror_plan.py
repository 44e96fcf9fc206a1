"""The mirror's decisions, at sizes that no test could run."""

import collections
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from campaign.base.errors import BadInput
from campaign.node.snapshot_keeper import PartLabel
from campaign.policy.mirror_interval import snapshot_interval
from campaign.train import mirror
from campaign.train.free_memory import cgroup_room
from campaign.train.mirror_plan import choose_partners, choose_snapshot, plan_fetches

pytestmark = pytest.mark.torch

OFFER = {"attempt": 3, "since": 2, "checkpoint": 10}


def stored(hosts, **changes):
    held = collections.defaultdict(list)
    for rank, partners in enumerate(choose_partners(hosts)):
        label = PartLabel(2, 20, "train/1", len(hosts), 10, rank, 1, "")._replace(**changes)
        for keeper in (rank, partners.target):
            held[hosts[keeper]].append(label)
    return held


def lose_one_and_shuffle(nodes, per_node, seed):
    names, rng = [f"n{number}" for number in range(nodes)], random.Random(seed)
    held = stored([name for name in names for _ in range(per_node)])
    del held[names[lost := rng.randrange(nodes)]]
    names[lost] = "spare"
    rng.shuffle(names)
    hosts = [name for name in names for _ in range(per_node)]

    snapshot = choose_snapshot(held, "train/1", len(hosts), OFFER)
    fetches, _ = plan_fetches(snapshot, held, hosts, set(range(len(hosts))))
    for rank, fetch in enumerate(fetches):
        assert fetch.own.rank == rank
        assert fetch.own in held[hosts[rank if fetch.source is None else fetch.source]]
        assert fetch.source is None or fetch.own in fetches[fetch.source].sends
        assert all(fetches[label.rank].source == rank for label in fetch.sends)
        assert len(fetch.sends) <= 2


@given(st.integers(2, 9), st.integers(1, 4), st.integers())
def test_any_one_node_can_be_lost_and_no_rank_sends_to_more_than_two(nodes, per_node, seed):
    lose_one_and_shuffle(nodes, per_node, seed)


def test_the_same_holds_for_6144_ranks():
    lose_one_and_shuffle(512, 12, seed=0)


@given(st.lists(st.sampled_from("abcd"), min_size=2, max_size=16))
def test_partners_are_on_other_hosts_wherever_the_ranks_lie(hosts):
    if 2 * max(map(hosts.count, hosts)) <= len(hosts):
        partners = choose_partners(hosts)
        for rank, (target, _) in enumerate(partners):
            assert hosts[target] != hosts[rank]
            assert partners[target].source == rank


@pytest.mark.parametrize(
    ("changes", "why"),
    [
        ({"attempt": 1}, "hold no snapshot"),
        ({"owner": "train/2"}, "hold no snapshot"),
        ({"ranks": 4}, "is of 4 ranks, not 2"),
        ({"step": 10}, "no newer than the checkpoint"),
        ({"checkpoint": 15}, "follows the checkpoint of step 15"),
    ],
)
def test_a_snapshot_of_another_history_is_refused(changes, why):
    assert why in choose_snapshot(stored("ab", **changes), "train/1", 2, OFFER)


@pytest.mark.parametrize(
    ("cost", "is_first", "seconds"), [(0.1, False, 60), (2, False, 200), (7, True, 60), (7, False, None)]
)
def test_snapshots_are_spaced_to_cost_a_hundredth(cost, is_first, seconds):
    assert snapshot_interval(60, cost, is_first) == seconds


@pytest.mark.parametrize("text", ["0", "-1", "nan", "inf", "1m"])
def test_a_bad_interval_is_named(monkeypatch, text):
    monkeypatch.setenv(mirror.SECONDS_VARIABLE, text)
    with pytest.raises(BadInput, match=mirror.SECONDS_VARIABLE):
        mirror._wanted_seconds()


def test_the_limits_of_both_versions_of_cgroups_count(tmp_path):
    files = {
        "own": "4:memory:/job/step\n3:cpuset:/\n0::/job/step\n",
        "job/step/memory.max": "max\n",
        "job/memory.max": "1000\n",
        "job/memory.current": "900\n",
        "job/memory.stat": "shmem 500\nactive_file 20\ninactive_file 30\n",
        "memory/job/memory.limit_in_bytes": "2000\n",
        "memory/job/memory.usage_in_bytes": "900\n",
        "memory/job/memory.stat": "inactive_file 1\ntotal_inactive_file 70\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cgroup_room(tmp_path, tmp_path / "own") == [1170, 150]
