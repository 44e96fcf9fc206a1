"""A save's and a load's work follows the model's size, and not the number of ranks."""

import itertools
import math
import random
import re

import psutil
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import distribute_tensor

from campaign.node.hook.collectives import CollectiveSampler
from campaign.node.trainer.side_group import parent_of, subtrees_of
from campaign.train import Checkpointer, CheckpointFailed, interpreter_time, setup, shard_files, shards
from campaign.train.load_plan import ReplicaGroup, Want, plan_reads, stored_tensors
from campaign.train.pieces import Holders, Piece
from campaign.train.ranks import Ranks
from campaign.train.save_plan import Offer, WrittenPiece, assign_writers, build_metadata
from tests.train.ranks import Job, open_sockets
from tests.train.toy import Toy

pytestmark = pytest.mark.torch


@pytest.mark.parametrize("size", [1, 2, 3, 7, 8, 12, 6144, 61440])
def test_the_tree_reaches_every_rank_in_order_over_few_connections(size):
    def under(rank):
        subtrees = list(subtrees_of(rank, size))
        assert len(subtrees) <= math.ceil(math.log2(size))
        assert all(parent_of(ranks.start) == rank for ranks in subtrees)
        assert [under(ranks.start) for ranks in subtrees] == [list(ranks) for ranks in subtrees]
        return [rank, *itertools.chain(*subtrees)]

    assert under(0) == list(range(size))


def through_the_tree():
    setup()
    before = open_sockets()
    ranks = Ranks()
    results = ranks.gather(ranks.rank), ranks.scatter("abcdef"), ranks.total([1, ranks.rank])

    def fail_on_some():
        if ranks.rank in (3, 5):
            raise KeyError(ranks.rank)

    with pytest.raises(KeyError, match="3"):
        ranks.each(fail_on_some)
    opened = open_sockets() - before - 1  # one listens
    dist.barrier()
    return *results, opened, CollectiveSampler(print).counters()


def test_real_ranks_talk_only_to_their_parent_and_children():
    gathered, scattered, totals, opened, counters = zip(*Job(6, through_the_tree).results(), strict=True)
    assert gathered == ([0, 1, 2, 3, 4, 5], [], [], [], [], [])
    assert ("".join(scattered), totals) == ("abcdef", ([6, 15],) * 6)
    assert opened == (3, 1, 2, 1, 2, 1)
    assert counters == ({"0": 1},) * 6  # or the watchdog would take the tree's leaves to be behind


def split(key, rows, shards):
    """As torch splits a matrix of 3 columns."""
    step = -(-rows // shards)
    return [Piece(key, (at, 0), (min(step, rows - at), 3), (rows, 3)) for at in range(0, rows, step)]


def holders(lengths, replicas, shards, item):
    pieces = [split(f"w{number}", rows, shards) for number, rows in enumerate(lengths)]
    return [
        Holders(
            list(range(shard, replicas * shards, shards)),
            [item(each[shard], shard) for each in pieces if shard < len(each)],
        )
        for shard in range(shards)
    ]


grids = st.tuples(st.integers(1, 5), st.integers(1, 4))


@given(st.lists(st.integers(1, 30), min_size=1, max_size=8), grids, grids)
def test_every_element_is_written_once_and_read_by_one_replica_in_any_other_grid(lengths, old, new):
    groups = holders(lengths, *old, lambda piece, _: Offer(piece, piece.sizes[0], True))
    keys = assign_writers(groups, math.prod(old))
    files = [
        [
            WrittenPiece(o.piece, torch.float32, 0, 1)
            for o in groups[rank % old[1]].items
            if o.piece.key in own
        ]
        for rank, own in enumerate(keys)
    ]
    assert sum(each.piece.sizes[0] for file in files for each in file) == sum(lengths)
    for ranks, offers in groups:
        loads = [sum(each.piece.sizes[0] for each in files[rank]) for rank in ranks]
        assert max(loads) - min(loads) <= max((offer.size for offer in offers), default=0)

    wants = holders(lengths, *new, lambda piece, shard: Want(piece, ReplicaGroup(str(shard), new[0])))
    reads, sources = plan_reads(wants, stored_tensors(build_metadata(files)), math.prod(new))
    assert sum(piece.sizes[0] for each in reads for piece, _ in each.pieces) == sum(lengths)
    for rank, each in enumerate(reads):
        for piece, boxes in each.pieces:
            assert sources[str(rank % new[1])][piece.key] == rank
            stored = {row for box in boxes for row in range(box.offsets[0], box.offsets[0] + box.sizes[0])}
            assert stored >= set(range(piece.offsets[0], piece.offsets[0] + piece.sizes[0]))
    if old[1] == new[1]:
        assert not any(each.for_others for each in reads)


def test_a_tensor_with_a_piece_that_no_rank_holds_is_not_saved():
    first, _ = split("w", 4, 2)
    with pytest.raises(CheckpointFailed, match=r"hold 6 elements of w, which has the shape \[4, 3\]"):
        assign_writers([Holders([0], [Offer(first, 1, True)])], 1)


def test_a_plain_tensor_that_the_ranks_have_sharded_by_hand_is_not_saved():
    groups = [Holders([rank], [Offer(split("w", 2 + rank, 1)[0], 1, True)]) for rank in (0, 1)]
    with pytest.raises(CheckpointFailed, match=r"\[2, 3\] on one rank and \[3, 3\] on rank 1"):
        assign_writers(groups, 2)


def unusual_tensors(folder):
    """A stride other than 1, a mesh that leaves a rank out, and DDP's first save in inference mode."""
    setup()
    mesh = dist.DeviceMesh("cpu", [0, 1])

    def build(value):
        model = nn.ModuleDict({"net": nn.parallel.DistributedDataParallel(nn.Linear(2, 2))})
        model.register_buffer("column", torch.full((1, 5), value)[:, 0])
        model.some = nn.Parameter(distribute_tensor(torch.full((3,), value), mesh))
        return model

    with Checkpointer(model := build(1.0), folder=folder) as checkpointer:
        for step in (1, 2):
            model["net"](torch.ones(2)).sum().backward()
            with torch.inference_mode():
                checkpointer.save(step)
    with Checkpointer(model := build(0.0), folder=folder) as checkpointer:
        checkpointer.load()
    return model.column.item(), model.some.to_local().sum().item()


def test_unusual_tensors_are_saved_and_loaded(tmp_path):
    assert Job(3, unusual_tensors, tmp_path).results() == [(1, 3), (1, 3), (1, 0)]


def count_calls(owner, name):
    calls, original = [], getattr(owner, name)
    setattr(owner, name, lambda *arguments: (calls.append(1), original(*arguments))[1])
    return calls


def save_often(folder):
    plans, indexes = count_calls(shards, "assign_writers"), count_calls(shards, "build_metadata")
    toy, counts = Toy("hsdp", folder=folder), []
    with toy.checkpointer:
        for step in range(7):
            if step:
                toy.advance()
            if step == 5 and toy.rank == 3:
                toy.data["buffer"] = random.randbytes(100_000)
            toy.checkpointer.save(step)
            toy.checkpointer.wait()
            counts.append((len(plans), len(indexes)))
    again = Toy("hsdp", folder=folder)
    again.checkpointer.load()
    return counts, again.data == toy.data and again.digest() == toy.digest()


def test_the_plan_and_the_metadata_are_made_again_only_when_a_ranks_tensors_change(tmp_path):
    """The optimizer has no state at step 0, and one rank's own state grows at step 5."""
    counts, same = zip(*Job(4, save_often, tmp_path).results(), strict=True)
    assert counts[0] == [(1, 1), (2, 2), (2, 2), (2, 2), (2, 2), (2, 3), (2, 3)]
    assert all(same)
    dcp_to_torch_save(tmp_path / "step-4", tmp_path / "whole.pt")
    assert torch.load(tmp_path / "whole.pt")["model.0.weight"].shape == (7, 5)


def bytes_read_by_a_load(folder, wrap):
    def build(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(6)))
        if wrap == "hsdp":
            fully_shard(model, mesh=dist.init_device_mesh("cpu", (3, 2), mesh_dim_names=("copy", "shard")))
        optimizer = torch.optim.AdamW(model.parameters())
        return model, optimizer, Checkpointer(model, optimizer, folder=folder)

    setup()
    model, optimizer, checkpointer = build(0)
    model(torch.ones(256)).sum().backward()
    optimizer.step()
    with checkpointer:
        checkpointer.save(1)
    build(1)[2].load()  # which also reads the modules that it imports
    resumed, _, checkpointer = build(2)
    before = psutil.Process().io_counters().read_chars  # of files; gloo's `recv` is not counted
    checkpointer.load()
    read = psutil.Process().io_counters().read_chars - before
    torch.testing.assert_close(resumed.state_dict(), model.state_dict(), rtol=0, atol=0)
    return read


@pytest.mark.parametrize(("wrap", "size"), [("hsdp", 6), ("plain", 3)])
def test_three_replicas_read_the_shared_disk_once(tmp_path, wrap, size):
    read = sum(Job(size, bytes_read_by_a_load, tmp_path, wrap).results())
    assert 1 <= read / sum(path.stat().st_size for path in (tmp_path / "step-1").iterdir()) <= 1.1


def stages_of_a_pipeline(folder):
    """The ranks have different names, and one in common."""
    rank = setup().rank

    def build(value):
        model = nn.ModuleDict({f"stage{rank // 2}": nn.Linear(2, 2), "tied": nn.Linear(2, 2)})
        for name, parameter in model.named_parameters():
            nn.init.constant_(parameter, value * (1 + rank // 2 if "stage" in name else 7))
        return model

    with Checkpointer(saved := build(1), folder=folder) as checkpointer:
        checkpointer.save(1)
    with Checkpointer(loaded := build(0), folder=folder) as checkpointer:
        checkpointer.load()
    torch.testing.assert_close(loaded.state_dict(), saved.state_dict())


def test_a_tensor_that_only_some_ranks_have_is_read_by_each_of_them(tmp_path):
    assert Job(3, stages_of_a_pipeline, tmp_path).results() == [None] * 3


def test_a_long_load_tells_the_job_and_the_log_that_it_advances(tmp_path, reports, monkeypatch, capsys):
    reports.use(monkeypatch)
    Toy(folder=tmp_path).train(1)
    monkeypatch.setattr(shard_files, "REPORT_SECONDS", 0)
    monkeypatch.setattr(shard_files, "LOG_SECONDS", 0)
    Toy(folder=tmp_path).checkpointer.load()
    assert re.search(r"still loading: rank 0 has read 0\.0 GB", capsys.readouterr().out)
    assert reports.of_kind("storage-wait")


def test_the_writers_python_counts_as_stall_and_its_bulk_work_does_not(tmp_path, monkeypatch):
    cpu, save = [0.0], torch.save
    monkeypatch.setattr(interpreter_time.time, "thread_time", lambda: cpu[0])

    def slow_save(value, file):
        cpu[0] += 100 * torch.is_tensor(value)
        save(value, file)

    monkeypatch.setattr(torch, "save", slow_save)
    with Checkpointer(nn.Linear(1024, 1024), folder=tmp_path) as checkpointer:
        checkpointer.save(1)
    assert 200 <= checkpointer.saves[0].stall < 300  # the bias and the rank's own state, but not the weight
