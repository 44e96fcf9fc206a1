"""Hangs as devices show them: victims spin, waiting passes from group to group, and little is reported."""

import itertools
import random
from dataclasses import replace

import pytest

from campaign.journal.history import AttemptRecord
from campaign.node.ranks import merge_alike
from campaign.policy.hang_attribution import RankState, holding_up
from campaign.policy.watchdog import SPIN_SECONDS, Watchdog, false_alarms
from campaign.spec.stage import WatchdogSettings
from campaign.supervisor.agent_pool import _rank_states

BACKWARD = ("graph.py:1 in _engine_run_backward", "train.py:9 in main")
STEP = [*["shard", "tensor", "tensor"] * 2, *["shard", "tensor", "shard", "replica"] * 2, "world"]
PROGRAM = STEP * 4


class Mesh:
    """HSDP with tensor parallelism. Every rank runs `PROGRAM`, a collective along one axis at a time."""

    def __init__(self, replicas, shards, tensor, per_host):
        self.groups = [
            {"tensor": f"t{r}.{s}", "shard": f"s{r}.{t}", "replica": f"r{s}.{t}", "world": "0"}
            for r, s, t in itertools.product(range(replicas), range(shards), range(tensor))
        ]
        self.ranks = range(len(self.groups))
        self.hosts = [f"n{rank // per_host}" for rank in self.ranks]

    def reached(self, culprit, at):
        """The first collective that each rank cannot finish, if the culprit never begins number `at`."""
        blocked = {culprit: at}
        for place in range(at, len(PROGRAM)):
            lacking = {self.groups[rank][PROGRAM[place]] for rank in blocked}
            for rank in self.ranks:
                if self.groups[rank][PROGRAM[place]] in lacking:
                    blocked.setdefault(rank, place)
        return blocked

    def state(self, rank, enqueued, **fields):
        groups = {group: PROGRAM[:enqueued].count(axis) for axis, group in self.groups[rank].items()}
        fields = {"busy": True, "stack": BACKWARD, "still": 200, "holds_gil": False, **fields}
        return RankState(self.hosts[rank], str(rank), groups, **fields)

    def blocking(self, culprit, at, **victims):
        """As with CCL_OP_SYNC=1: a host stays in its collective, and only the counters tell."""
        blocked = self.reached(culprit, at)
        return [
            self.state(rank, at, device="finished")
            if rank == culprit
            else self.state(rank, blocked[rank] + 1, device="finished", **victims)
            for rank in self.ranks
        ]

    def running_ahead(self, culprit, at, device):
        """Hosts go on enqueueing until they read the loss at the end of the step."""
        end = (at // len(STEP) + 1) * len(STEP)
        victims = {"device": device, "waiting": device == "running", "blocker": "device"}
        return [
            self.state(rank, at, device="unseen" if device == "unseen" else "finished")
            if rank == culprit
            else self.state(rank, end, **victims)
            for rank in self.ranks
        ]

    def hung_kernel(self, culprit, at, own, others):
        """Rank 0 reads the loss. The other hosts go on until their launch queues are full."""
        end, blocked = (at // len(STEP) + 1) * len(STEP), self.reached(culprit, at)
        return [
            self.state(
                rank,
                end if rank == 0 else max(end, blocked[rank] + 5),
                device=own if rank == culprit else others,
                waiting=others != "unseen",
                blocker="device" if rank == 0 else None,
            )
            for rank in self.ranks
        ]

    def holding_gil(self, ranks, rank, lag):
        """Its last report is `lag` collectives old."""
        enqueued = sum(ranks[rank].groups.values())
        ranks[rank] = self.state(rank, max(0, enqueued - lag), stale=True, holds_gil=True)
        return ranks


def over_the_wire(ranks):
    found = []
    for host, states in itertools.groupby(ranks, lambda rank: rank.host):
        rows = [{name: getattr(rank, name) for name in RankState.__slots__} for rank in states]
        found += _rank_states(host, merge_alike(rows))
    return found


def blamed(ranks):
    return {rank.host for rank in holding_up(over_the_wire(ranks))}


def hangs(mesh, rng):
    """Each kind of hang, with the culprit's host."""
    culprit, victim = rng.sample(mesh.ranks, 2)
    at, lag = len(STEP) + rng.randrange(len(STEP)), rng.randrange(len(STEP))
    kinds = {
        "unseen victims": mesh.blocking(culprit, at),
        "seen victims": mesh.blocking(culprit, at, waiting=True),
        "nccl": mesh.running_ahead(culprit, at, "running"),
        "no status": mesh.running_ahead(culprit, at, "unseen"),
        "timed kernel": mesh.hung_kernel(culprit, at, "queued", "running"),
        "untimed kernel": mesh.hung_kernel(culprit, at, "untimed", "untimed"),
    }
    for name, ranks in list(kinds.items()):
        if "kernel" not in name:
            kinds[f"{name}, culprit has the GIL"] = mesh.holding_gil(list(ranks), culprit, lag)
            kinds[f"{name}, victim has the GIL"] = mesh.holding_gil(list(ranks), victim, lag)
    kinds["timed kernel, victim has the GIL"] = mesh.holding_gil(list(kinds["timed kernel"]), victim, lag)
    return mesh.hosts[culprit], kinds


@pytest.mark.parametrize("seed", range(6))
def test_of_512_ranks_the_culprit_is_named(seed):
    host, kinds = hangs(Mesh(8, 16, 4, per_host=8), random.Random(seed))
    undecided = {"untimed kernel", "no status, victim has the GIL"}
    for kind, ranks in kinds.items():
        assert blamed(ranks) in ([set(), {host}] if kind in undecided else [{host}]), kind
    assert blamed(kinds["untimed kernel"]) == set()


def test_in_any_layout_no_healthy_host_is_named():
    rng = random.Random(15)
    for _ in range(250):
        shape = rng.choice([1, 2, 3]), rng.choice([2, 3, 4]), rng.choice([1, 2, 4])
        mesh = Mesh(*shape, per_host=rng.choice([1, 2, 4]))
        host, kinds = hangs(mesh, rng)
        for kind, ranks in kinds.items():
            assert blamed(ranks) <= {host}, (kind, shape, ranks)
            if "GIL" not in kind and kind != "untimed kernel":
                assert blamed(ranks) == {host}, (kind, shape, ranks)


def test_a_rank_that_reads_the_loss_is_not_blamed_for_another_devices_kernel():
    mesh = Mesh(1, 8, 1, per_host=1)
    assert blamed(mesh.hung_kernel(5, len(STEP) + 3, "unseen", "unseen")) == set()


def rank(host, count, **fields):
    return RankState(host, host, {"0": count}, **fields)


@pytest.mark.parametrize(
    ("ranks", "hosts"),
    [
        # An agent of an earlier release does not say why a rank is stale.
        ([rank("a", 6, waiting=True), rank("b", 2, stale=True, busy=True), rank("c", 5, busy=True)], "c"),
        # Either of two may be waiting for the other.
        ([rank("a", 2, stale=True, holds_gil=True), rank("b", 5, busy=True)], ""),
        ([rank("a", 2, stale=True, holds_gil=True), rank("b", 5, waiting=True)], "a"),
        # A pipeline's stages, under NCCL and under gloo.
        ([rank("a", 5, waiting=True), rank("b", 5), rank("c", 5, waiting=True)], "b"),
        ([rank("a", 20, waiting=True), rank("b", 39), rank("c", 19, waiting=True)], "b"),
        # Two hosts that stall together more likely share a cause.
        ([*(rank(host, 6, waiting=True) for host in "abc"), rank("d", 5), rank("e", 5)], ""),
        ([rank("a", 5, waiting=True), rank("b", 6, blocker="backward")], ""),
    ],
)
def test_small_cases(ranks, hosts):
    assert blamed(ranks) == set(hosts)


VICTIM = rank("a", 6, busy=True, blocker="backward", stack=BACKWARD, still=0)
CULPRIT = rank("b", 5, busy=True, still=0)


def training(earlier=()):
    watchdog = Watchdog.after(earlier, WatchdogSettings())
    for step in range(1, 11):
        watchdog.saw_step(step - 10, step)
    return watchdog


def ended_after(watchdog, ranks, moves_until=0):
    for now in range(0, 4000, 5):
        seen = [each if each.still is None else replace(each, still=now) for each in ranks]
        if moves_until:
            seen[-1].still = max(0, now - moves_until)
        if watchdog.verdict(now, seen):
            return now
    return None


@pytest.mark.parametrize(
    ("culprit", "seconds"),
    [
        ({}, SPIN_SECONDS),
        ({"busy": False}, SPIN_SECONDS),
        ({"stale": True, "holds_gil": True}, SPIN_SECONDS),
        ({"works": True}, 1800),
        ({"still": None}, 1800),
        ({"stack": ["t.py:1 in evaluate"]}, 1800),
        ({"stack": ["t.py:1 in save_checkpoint"], "stale": True, "holds_gil": True}, 1800),
        ({"stack": ["t.py:1 in compile_fx"]}, 1800),
        ({"awaits": 3, "works": True}, 1800),
        ({"awaits": 3, "busy": False}, SPIN_SECONDS),  # for a program that does nothing
        ({"awaits": 0, "busy": False}, SPIN_SECONDS),  # on a socket that brings nothing
        ({"groups": {"0": 6}}, 1800),  # nobody waits for it
        ({"groups": {"0": 6}, "blocker": "backward"}, SPIN_SECONDS),  # as when the fabric hangs
    ],
)
def test_spinning_is_ended_within_three_minutes_and_work_is_not(culprit, seconds):
    assert SPIN_SECONDS <= 160
    assert ended_after(training(), [VICTIM, replace(CULPRIT, **culprit)]) == seconds


def test_a_wait_for_an_idle_program_is_a_hang_only_if_others_wait_for_it():
    asleep = replace(CULPRIT, busy=False, awaits=3)
    assert ended_after(training(), [rank("a", 6, waiting=True, still=0), asleep]) == SPIN_SECONDS
    assert ended_after(training(), [asleep]) == 1800


def test_ranks_that_all_compute_beside_a_device_that_tells_nothing_are_not_waiting():
    ranks = [rank(host, 5, busy=True, still=0, device="unseen") for host in "ab"]
    assert ended_after(training(), ranks) == 1800


@pytest.mark.parametrize(("bursts", "seconds"), [(3, 1800), (40, SPIN_SECONDS)])
def test_with_no_step_logged_a_spin_counts_as_work_until_the_collectives_look_like_training(bursts, seconds):
    watchdog = Watchdog(WatchdogSettings())
    for burst in range(1, bursts + 1):
        watchdog.saw_collectives(burst - bursts, 10 * burst, ranks=2)
    assert ended_after(watchdog, [VICTIM, CULPRIT]) == seconds


def test_the_limit_runs_from_when_the_stack_last_moved():
    assert ended_after(training(), [VICTIM, CULPRIT], moves_until=400) == 400 + SPIN_SECONDS


def test_a_victims_logger_is_not_work():
    assert ended_after(training(), [replace(VICTIM, works=True), CULPRIT]) == SPIN_SECONDS


def test_a_victim_that_polls_is_not_at_work():
    assert ended_after(training(), [CULPRIT, VICTIM], moves_until=4000) == SPIN_SECONDS


def test_a_save_that_has_ended_excuses_no_spin():
    watchdog = training()
    watchdog.saw_checkpoint(0)
    watchdog.saw_phases(["save"])
    watchdog.saw_phases([])
    assert ended_after(watchdog, [VICTIM, CULPRIT]) == SPIN_SECONDS


def test_every_reported_evaluation_may_spin_and_not_only_the_first():
    watchdog = training()
    watchdog.saw_phase("evaluation")
    watchdog.saw_step(0, 11)
    watchdog.saw_phase("evaluation")
    assert ended_after(watchdog, [VICTIM, CULPRIT]) == 1800


@pytest.mark.parametrize("culprit", [CULPRIT, replace(CULPRIT, stale=True, holds_gil=True)])
def test_a_spin_that_comes_again_gets_its_30_minutes_and_clears_the_host(culprit):
    def record(number, watchdog):
        seen = {"longest_gap": watchdog.longest_pause, "timed_out_after": watchdog.timed_out_after}
        return AttemptRecord(number, 1, 1, 1, "1", ("a", "b"), 0, 0, blame=("b",), step=10, **seen)

    ended_after(first := training(), [VICTIM, culprit])
    assert ended_after(training([record(1, first)]), [VICTIM, culprit]) == 1800
    second = training([record(1, first)])
    second.saw_step(400, 11)
    assert false_alarms([record(1, first), record(2, second)]) == {1}
