"""Real ranks keep snapshots with real keepers, one for each host, and resume from them."""

import errno
import os
import signal

import pytest
import torch

from campaign.node import snapshot_keeper
from campaign.node.snapshot_keeper import NodeMemory, PartLabel, SnapshotKeeper
from campaign.train import mirror, snapshot_parts
from tests.support.trainer_reports import settings
from tests.train.ranks import Job
from tests.train.toy import Toy, flip_bit

pytestmark = pytest.mark.torch

TOTAL = 6


class Nodes:
    """The part of a job that the mirror needs. A host that is left out of an attempt is out of its reach."""

    def __init__(self, prefix, folder):
        self.prefix, self.folder, self.attempts = prefix, folder, 0
        self.keepers = {host: SnapshotKeeper(self.prefix, host) for host in "abcde"}
        for keeper in self.keepers.values():
            keeper.start()

    def start(self, hosts, function, *arguments, since=1, checkpoint=0, on_failure="always", **env):
        self.attempts += 1
        offer = {"attempt": self.attempts, "since": since, "checkpoint": checkpoint, "suspect": None}
        env = {
            **settings(owner="train/1", on_failure=on_failure, mirror=offer),
            "CAMPAIGN_AGENT": self.prefix,
            "CAMPAIGN_CHECKPOINTS": self.folder,
            "CAMPAIGN_RESUME": self.folder / f"step-{checkpoint}" if checkpoint else "",
            mirror.SECONDS_VARIABLE: 1e-9,
            **env,
        }
        self.job = Job(len(hosts), on_hosts, hosts, function, *arguments, env=env)
        return self.job

    def labels(self, host):
        return NodeMemory(self.prefix, [host]).contents()[1]

    def held(self, host):
        return sorted((label.step, label.rank) for label in self.labels(host))

    def damage(self, host, rank):
        (label,) = (label for label in self.labels(host) if label.rank == rank)
        with open(NodeMemory(self.prefix, [host]).get(label), "r+b") as file:
            byte = os.pread(file.fileno(), 1, label.size - 1)
            os.pwrite(file.fileno(), bytes([byte[0] ^ 1]), label.size - 1)


@pytest.fixture
def nodes(tmp_path, reports):
    nodes = Nodes(reports.env["CAMPAIGN_AGENT"], tmp_path / "shared")
    yield nodes
    for keeper in nodes.keepers.values():
        keeper.drop_before(nodes.attempts + 1)


def on_hosts(hosts, function, *arguments):
    os.environ["CAMPAIGN_HOST"] = hosts[int(os.environ["RANK"])]
    snapshot_parts._BLOCK = 1000  # so that a part takes several
    return function(*arguments)


def train(until, prepare=None, options=None):
    """Ends as a crash would, without closing. Returns where it began, and its state."""
    toy = Toy(**options or {})
    start = toy.checkpointer.load()
    toy.checkpointer.wait()
    for step in range(start + 1, until + 1):
        toy.advance()
        if prepare:
            prepare(toy, step)
        toy.checkpointer.step(step)
        toy.checkpointer.wait()
    return start, toy.digest()


def undisturbed(ranks, folder):
    return Job(ranks, train, TOTAL, None, {"folder": folder}).results()[0][1]


@pytest.mark.slow
def test_a_lost_node_costs_nothing_and_no_shard_is_read_from_the_disk(nodes, tmp_path):
    """Three nodes make a ring of partners. Each relaunch has lost another, and shuffles the rest."""
    nodes.start("aabbcc", train, 3, None, {"every_steps": 2}).results()
    assert [nodes.held(host) for host in "abc"] == [
        [(3, rank) for rank in ranks] for ranks in ([0, 1, 4, 5], [0, 1, 2, 3], [2, 3, 4, 5])
    ]
    for shard in nodes.folder.glob("step-2/*.distcp"):
        flip_bit(shard)

    assert {start for start, _ in nodes.start("ddccaa", train, 3, checkpoint=2).results()} == {3}
    assert "resumed from the mirror at step 3" in nodes.job.log()
    assert [len(nodes.held(host)) for host in "dca"] == [4, 4, 4]  # before any step, it has two copies again
    results = nodes.start("aaeedd", train, TOTAL, checkpoint=2).results()
    assert set(results) == {(3, undisturbed(6, tmp_path / "plain"))}


def test_a_damaged_copy_gives_way_to_the_other_and_two_to_the_checkpoint(nodes, tmp_path):
    expected = undisturbed(2, tmp_path / "plain")
    nodes.start("ab", train, 3, None, {"every_steps": 2}).results()
    nodes.damage("a", rank=0)
    assert nodes.start("ab", train, 3, checkpoint=2).results()[0][0] == 3
    assert "passing over rank 0's part of the snapshot on a" in nodes.job.log()

    nodes.damage("a", rank=1)
    assert nodes.start("ac", train, TOTAL, checkpoint=2).results()[0] == (2, expected)
    assert "because the snapshot of step 3 lacks an intact part for rank 1" in nodes.job.log()


def test_a_snapshot_of_another_model_is_left_alone(nodes):
    nodes.start("ab", train, 1).results()
    assert nodes.start("ab", train, 0, None, {"width": 9}).results()[0][0] == 0
    assert "because the snapshot does not fit" in nodes.job.log()
    assert nodes.held("a") == nodes.held("b") == []


def fail_to_restore():
    def unreadable(_):
        raise OSError(errno.EIO, "the data set is away")

    toy = Toy()
    toy.scheduler.load_state_dict = unreadable
    toy.checkpointer.load()


def test_a_load_that_fails_halfway_does_not_go_on_from_step_0(nodes):
    nodes.start("ab", train, 1).results()
    assert all("the data set is away" in line for line in nodes.start("ab", fail_to_restore).errors())
    assert nodes.held("a") == [(1, 0), (1, 1)]


def die_between_two_copies(toy, step):
    put = NodeMemory.put

    def put_one(*arguments):
        put(*arguments)
        os.kill(os.getpid(), signal.SIGKILL)

    if step == 3 and toy.rank == 1:
        NodeMemory.put = put_one


def test_a_kill_in_the_middle_of_a_snapshot_leaves_the_one_before(nodes, tmp_path):
    job = nodes.start("ab", train, TOTAL, die_between_two_copies)
    job.join()
    assert nodes.held("b") == [(2, 0), (2, 1), (3, 1)]
    assert nodes.start("cb", train, TOTAL).results()[0] == (2, undisturbed(2, tmp_path / "plain"))


def spoil(toy, step):
    if step == 2:
        with torch.no_grad():
            next(toy.model.parameters()).to_local().fill_(float("nan"))


def test_a_snapshot_that_fails_the_probe_is_not_kept_and_ends_nothing(nodes, reports):
    nodes.start("ab", train, 2, spoil).results()
    assert "keeping no snapshot of step 2" in nodes.job.log()
    assert nodes.held("a") == [(1, 0), (1, 1)]
    assert "mirror" in reports.of_kind("hello")[-1]["can"]
    assert reports.of_kind("rejected") == []


def run_short(toy, step):
    if step == 2 and toy.rank == 1:
        mirror.free_shared_memory = lambda: 100


def fill_up(toy, step):
    """While the partner's copy comes in."""
    files = [snapshot_parts._new_file]

    def new_file():
        if not files:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return files.pop()()

    if step == 2 and toy.rank == 1:
        snapshot_parts._new_file = new_file


def slow_down(toy, step):
    toy.checkpointer._mirror._interval = 0
    mirror.InterpreterTime.seconds = 7


@pytest.mark.parametrize(
    ("harm", "why"),
    [(run_short, "GB to spare"), (fill_up, "answers ENOSPC"), (slow_down, "over 1% of the time")],
)
def test_it_turns_itself_off_and_says_why(nodes, reports, harm, why):
    nodes.start(
        "ab", train, 4, harm, {"every_steps": 3}, on_failure="auto" if harm is slow_down else "always"
    )
    nodes.job.results()
    assert why in reports.of_kind("warning")[-1]["text"]
    assert reports.of_kind("hello")[-1]["cannot"] == ["mirror"]
    assert nodes.held("a") == nodes.held("b") == []
    assert (nodes.folder / "step-3").is_dir()


def test_where_it_was_asked_for_its_cost_is_only_warned_of(nodes, reports):
    nodes.start("ab", train, 3, slow_down).results()
    assert "costs over 1%" in reports.of_kind("warning")[-1]["text"]
    assert nodes.held("a") == [(3, 0), (3, 1)]


def lose_the_agent(toy, step):
    if step == 2 and toy.rank == 1:
        toy.checkpointer._mirror._memory = NodeMemory("@nobody", ["b"])


def test_an_agent_that_dies_before_its_ranks_leaves_the_other_nodes_their_snapshot(nodes):
    nodes.start("ab", train, 3, lose_the_agent).results()
    assert "does not answer" in nodes.job.log()
    assert nodes.held("a") == [(1, 0), (1, 1)]


def close(saves):
    toy = Toy()
    start = toy.checkpointer.load()
    assert toy.checkpointer.load() == start
    toy.advance()
    toy.checkpointer.step(start + 1)
    if saves:
        toy.checkpointer.save(start + 1)
    toy.checkpointer.close()
    return start


def test_on_one_node_it_outlives_the_ranks_and_is_dropped_once_it_is_saved(nodes):
    nodes.start("aa", close, False).results()
    assert nodes.held("a") == [(1, 0), (1, 1)]
    assert nodes.start("aa", close, True).results() == [1, 1]
    assert nodes.held("a") == []


def test_a_trainer_with_replicas_keeps_none(nodes, reports):
    nodes.start("ab", train, 1, None, {"wrap": "ddp"}).results()
    assert nodes.held("a") == []
    assert "mirror" not in reports.of_kind("hello")[-1]["can"]


def test_a_dropped_part_is_freed_though_another_process_holds_it_open(nodes):
    memory, label = NodeMemory(nodes.prefix, ["a"]), PartLabel(1, 1, "train/1", 1, 0, 0, 4, "")
    with snapshot_parts._new_file() as file:
        os.write(file.fileno(), b"part")
        for each in (label, label._replace(attempt=2)):
            memory.put(each, file.fileno())
        nodes.keepers["a"].drop_before(2)
        assert (os.fstat(file.fileno()).st_size, os.fstat(file.fileno()).st_nlink) == (4, 0)
        memory.keep_only(None)
        assert os.fstat(file.fileno()).st_size == 0


def as_another_user(prefix, trusting):
    os.setuid(65534)
    if trusting:
        snapshot_keeper.is_own_user = lambda _: True
    NodeMemory(prefix, ["a"]).contents()


@pytest.mark.skipif(os.getuid() != 0, reason="needs root to become another user")
def test_ranks_and_keepers_of_different_users_do_not_talk(nodes):
    def asks(trusting):
        if (pid := os.fork()) == 0:
            try:
                as_another_user(nodes.prefix, trusting)
            except ConnectionError as error:
                os._exit(1 if isinstance(error, ConnectionRefusedError) else 2)
            finally:
                os._exit(0)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    assert (asks(trusting=False), asks(trusting=True)) == (1, 2)


def save_during_a_transfer(toy, step):
    """The snapshot of step 2 gets no further until its save has been asked for."""
    if step == 2:
        blocks, waits = snapshot_parts._blocks, toy.checkpointer._mirror._save_waits

        def slow(size):
            assert waits.wait(60)
            yield from blocks(size)

        snapshot_parts._blocks = slow
        toy.checkpointer.step(step)
        toy.checkpointer.save(step)


def save_after_its_snapshot(toy, step):
    toy.checkpointer.step(step)
    toy.checkpointer.wait()
    toy.checkpointer.save(step)


def test_a_save_ends_a_transfer_and_outdates_a_snapshot_of_its_step(nodes):
    nodes.start("ab", train, 2, save_during_a_transfer).results()
    assert nodes.held("a") == [(1, 0), (1, 1)]
    assert (nodes.folder / "step-2").exists()
    nodes.start("ab", train, 3, save_after_its_snapshot, checkpoint=2).results()
    assert nodes.held("a") == []
