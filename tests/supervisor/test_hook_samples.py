"""What the hook reads from real stacks, and from flight recorders that stand in for NCCL's."""

import contextlib
import functools
import json
import operator
import random
import sys
import threading
import types
import weakref

import pytest

from campaign.node.hook import collectives, stacks


class Native:
    """Its methods block without a Python frame, as torch's do."""

    def __init__(self):
        self.entered, self.lock = threading.Lock(), threading.Lock()
        self.entered.acquire()
        self.lock.acquire()
        calls = filter(None, map(operator.call, [self.entered.release, self.lock.acquire]))
        self.item = self.wait = self.run = functools.partial(next, calls)


def define(file, source, **names):
    exec(compile(source, file, "exec"), names)
    return names


@contextlib.contextmanager
def blocked(source, file="train.py", name=None):
    """A thread that has got as far as a native call of `x`."""
    native = Native()
    thread = threading.Thread(target=define, args=(file, source), kwargs={"x": native}, name=name)
    thread.start()
    try:
        assert native.entered.acquire(timeout=90)
        yield thread
    finally:
        native.lock.release()
        thread.join()


def sees(monkeypatch, main, blocker, has_groups=True):
    monkeypatch.setattr(threading, "main_thread", lambda: main)
    sampler = stacks.StackSampler()
    sampler.sample(0, has_groups)
    return sampler.sample(1, has_groups).blocker == blocker


BACKWARD = "def _engine_run_backward(): x.run()\n_engine_run_backward()"


@pytest.mark.parametrize(
    ("source", "file", "blocker"),
    [
        ("x.run()", "distributed_c10d.py", "collective"),
        ("x.run()", "_functional_collectives.py", "collective"),
        ("x.wait()", "schedules.py", "collective"),
        ("print(f'{x.item()}')", "train.py", "device"),
        (BACKWARD, "graph.py", "backward"),
        ("y = x.item\nx.run()", "train.py", None),
        ("x.run(bool(x.item))", "train.py", None),
        ("wait = True\nx.run(wait)", "train.py", None),
        ("os = x\nos.wait()", "train.py", None),
    ],
)
def test_what_a_stack_is_blocked_on(monkeypatch, source, file, blocker):
    with blocked(source, file) as main:
        assert sees(monkeypatch, main, blocker)


def test_without_a_process_group_a_native_wait_is_no_collective(monkeypatch):
    with blocked("x.wait()") as main:
        assert sees(monkeypatch, main, None, has_groups=False)


@pytest.mark.parametrize(
    ("source", "name", "blocker"),
    [(BACKWARD, "autograd", "collective"), (BACKWARD, "checkpoint-5", "backward"), ("x.run()", "any", None)],
)
def test_another_threads_collective_counts_only_if_training_waits_for_it(monkeypatch, source, name, blocker):
    with blocked(source) as main, blocked("x.run()", "_fsdp_collectives.py", name):
        assert sees(monkeypatch, main, blocker)


def test_a_sample_keeps_no_local_variable_alive():
    seen = []

    def step():
        tensor = Native()
        sampling = threading.Thread(target=lambda: seen.append(stacks.StackSampler().sample(0, True)))
        sampling.start()
        sampling.join()
        return weakref.ref(tensor)

    assert step()() is None
    assert any(frame.endswith(" in step") for frame in seen[0].frames)


def place(*calls):
    """Each call is a function's name and a line, innermost first."""
    return [stacks.Frame(CODE[name].__code__, line, 0) for name, line in calls]


CODE = define("t.py", "def main(): 1\ndef poll(): 2\ndef other(): 3")


@pytest.mark.parametrize(
    ("places", "samples_on_each", "moves"),
    [
        ([place(("main", 1)), place(("main", 2)), place(("poll", 1), ("main", 1))], 1, False),
        ([place(("main", 1))], 1, False),
        ([place(("main", 1)), place(("main", 2))], 40, True),
        ([place(("poll", 1), ("main", 1)), place(("other", 1), ("main", 1))], 1, True),
    ],
)
def test_a_tight_loop_stands_still_and_work_moves(places, samples_on_each, moves):
    motion = stacks._Motion()
    moved = [motion.has_moved(places[number // samples_on_each % len(places)]) for number in range(240)]
    assert any(moved[80:]) == moves


@pytest.mark.parametrize("share", [0.5, 0.7, 0.8, 0.9, 0.99])
def test_a_tight_loop_stands_still_however_its_samples_fall(share):
    rng, lines = random.Random(share), [place(("main", 1)), place(("poll", 1), ("main", 2))]
    for _ in range(10):
        motion = stacks._Motion()
        moved = [motion.has_moved(each) for each in rng.choices(lines, [share, 1 - share], k=600)]
        assert not any(moved[1:])


def status(enqueued, started, completed):
    numbers = {"enqueued": enqueued, "started": started, "completed": completed}
    return {f"last_{name}_collective": str(number) for name, number in numbers.items()}


@pytest.mark.parametrize(
    ("statuses", "state"),
    [
        ([status(900, 900, 900)], "finished"),
        ([status(900, -1, 897)], "untimed"),
        ([status(900, 898, 897)], "running"),
        ([status(900, 897, 897)], "queued"),
        ([status(900, 896, 897)], "queued"),  # one ended before it was seen to start
        ([status(900, 897, 897), status(40, 39, 38)], "running"),
        ([status(5, 900, 900)], "running"),  # a receive after an all-reduce
        ([status(5001, 5000, 5000)], "running"),  # its number hides any collective's
    ],
)
def test_nccls_counters(statuses, state):
    assert collectives.state_from_dump(statuses, [900, 40]) == state


class Group:
    group_name = "0"

    def __init__(self, backend, size):
        self._get_backend_name, self.size = lambda: backend, lambda: size
        self._get_sequence_number_for_group = lambda: 900


@pytest.fixture
def device(monkeypatch):
    """Returns a sampler over a stand-in for torch, and a list that grows with each dump."""

    def device(backend="nccl", size=8, hip=None, has_status=True):
        statuses = {"0": status(900, 897, 897)} if has_status else {}
        dumps, space = [], types.SimpleNamespace

        def dump(*_):
            dumps.append(None)
            return json.dumps({"pg_status": statuses})

        native = space(_distributed_c10d=space(_dump_nccl_trace_json=dump))
        monkeypatch.setitem(sys.modules, "torch", space(_C=native, version=space(hip=hip)))
        world = space(pg_map={Group(backend, size): ("undefined", None)})
        monkeypatch.setitem(sys.modules, "torch.distributed.distributed_c10d", space(_world=world))
        sampler = collectives.CollectiveSampler(lambda what, error: pytest.fail(f"{what}: {error}"))
        assert sampler.counters() == {"0": 900}
        return sampler, dumps

    return device


def test_a_large_job_dumps_only_when_it_stands_still_and_ever_less_often(device):
    sampler, dumps = device(size=6144)
    assert ({sampler.device_state(still % 9, True, False) for still in range(99)}, dumps) == ({"unseen"}, [])
    assert [sampler.device_state(still, True, False) for still in range(150)][10:] == ["queued"] * 140
    assert len(dumps) == 4
    assert sampler.device_state(0, True, False) == "unseen"


def test_rocm_dumps_only_when_asked(device):
    sampler, dumps = device(hip="6.4")
    assert (sampler.device_state(1000, True, False), dumps) == ("unseen", [])
    assert sampler.device_state(1000, True, True) == "queued"


@pytest.mark.parametrize(
    ("backend", "variable", "state"),
    [
        ("nccl", "OTHER", "unseen"),
        ("nccl", "TORCH_NCCL_BLOCKING_WAIT", "finished"),
        ("xccl", "OTHER", "unseen"),
        ("xccl", "CCL_OP_SYNC", "finished"),
    ],
)
def test_with_no_status_only_a_host_that_blocks_knows_its_collectives_ended(
    device, monkeypatch, backend, variable, state
):
    monkeypatch.delenv("CCL_OP_SYNC", raising=False)
    monkeypatch.setenv(variable, "1")
    assert device(backend, has_status=False)[0].device_state(60, True, False) == state
