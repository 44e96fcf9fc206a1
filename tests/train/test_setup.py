"""The choice of device and backend. Every accelerator here is a stand-in."""

import importlib.metadata
import os
import sys

import pytest
import torch
import torch.distributed as dist

from campaign.base.errors import BadInput, CampaignError
from campaign.train import devices, setup
from campaign.train.ranks import Ranks
from tests.train.ranks import Job, open_sockets

pytestmark = pytest.mark.torch

IPEX, ONECCL = "intel_extension_for_pytorch", "oneccl_bindings_for_pytorch"


class Machine:
    """Records what `setup` does, in order."""

    def __init__(self, monkeypatch, folder):
        self.patch, self.folder, self.events, self.versions = monkeypatch, folder, [], {}
        monkeypatch.setattr(os, "environ", {"RANK": "5", "WORLD_SIZE": "8", "LOCAL_RANK": "1"})
        monkeypatch.setattr(dist, "init_process_group", self._join)
        monkeypatch.setattr(dist, "is_xccl_available", lambda: False)
        monkeypatch.setattr(importlib.metadata, "version", self._version)
        monkeypatch.syspath_prepend(folder)
        for name in (IPEX, ONECCL, "mccl"):
            monkeypatch.setitem(sys.modules, name, None)
        for kind in ("cuda", "xpu", "mps"):
            self.has(kind, lambda: False)

    def has(self, kind, available=lambda: True, count=4):
        module = getattr(torch, kind)
        self.patch.setattr(module, "is_available", available)
        self.patch.setattr(module, "device_count", lambda: count)
        self.patch.setattr(module, "set_device", lambda at: self.events.append(f"{kind}:{at}"), raising=False)

    def install(self, module, version=torch.__version__, body=""):
        del sys.modules[module]
        (self.folder / f"{module}.py").write_text(body)
        importlib.invalidate_caches()
        self.versions["oneccl_bind_pt" if module == ONECCL else module] = version

    def _join(self, backend, **_):
        self.events.append((backend, os.environ.get("CCL_OP_SYNC")))

    def _version(self, name):
        if name not in self.versions:
            raise importlib.metadata.PackageNotFoundError(name)
        return self.versions[name]


@pytest.fixture
def machine(monkeypatch, tmp_path):
    return Machine(monkeypatch, tmp_path)


def sum_of_ranks():
    runtime = setup()
    total = torch.tensor(runtime.rank + 1)
    dist.all_reduce(total)
    return runtime == setup(), runtime.backend, total.item()


@pytest.mark.parametrize(("size", "total"), [(1, 1), (2, 3)])
def test_real_cpu_ranks_join_over_gloo(size, total):
    assert Job(size, sum_of_ranks).results() == [(True, "gloo", total)] * size


@pytest.mark.parametrize("wanted", [None, "cuda", "rocm"])
def test_cuda_and_rocm_take_nccl_after_selecting_the_device(machine, wanted):
    machine.has("cuda")
    assert setup(wanted).device == torch.device("cuda", 1)
    assert machine.events == ["cuda:1", ("nccl", None)]


def test_a_launcher_may_show_each_rank_one_device(machine):
    machine.has("cuda", count=1)
    assert setup().device == torch.device("cuda", 0)


@pytest.mark.parametrize(("preset", "expected"), [({}, "1"), ({"CCL_OP_SYNC": "0"}, "0")])
def test_xpu_takes_xccl_and_leaves_ipex_alone(machine, preset, expected):
    machine.has("xpu")
    machine.install(IPEX, body="raise SystemExit")
    machine.patch.setattr(dist, "is_xccl_available", lambda: True)
    os.environ.update(preset)
    setup()
    assert machine.events == ["xpu:1", ("xccl", expected)]


def test_mpi_is_started_first_where_oneccl_is_told_to_use_it(machine):
    machine.has("xpu")
    machine.patch.setattr(dist, "is_xccl_available", lambda: True)
    os.environ["CCL_KVS_MODE"] = "mpi"
    machine.patch.setitem(sys.modules, "mpi4py", None)
    with pytest.raises(CampaignError, match="CCL_KVS_MODE=mpi needs MPI to be started"):
        setup()
    assert machine.events == ["xpu:1"]

    machine.install(
        "mpi4py", body="__path__ = [__file__.removesuffix('mpi4py.py')]\nclass rc: finalize = True"
    )
    at_exit = []
    machine.patch.setattr(devices.atexit, "register", lambda *call: at_exit.append(call))
    machine.patch.setitem(sys.modules, "mpi4py.MPI", None)
    del sys.modules["mpi4py.MPI"]
    (machine.folder / "MPI.py").write_text("import os\nos.environ['CCL_OP_SYNC'] = 'after MPI'")
    importlib.invalidate_caches()
    setup()
    assert machine.events[-1] == ("xccl", "after MPI")

    ((finish, mpi),) = at_exit
    mpi.Is_finalized, mpi.Finalize = lambda: False, lambda: machine.events.append("finalized")
    for has_failed in (True, False):
        machine.patch.setattr(dist, "is_initialized", lambda is_up=has_failed: is_up)
        finish(mpi)
        assert ("finalized" in machine.events) != has_failed
    assert not sys.modules["mpi4py"].rc.finalize


def sockets_of_a_side_group():
    setup()
    dist.group.WORLD.bound_device_id = torch.device("xpu", 0)  # as `device_id=` leaves it
    before = open_sockets()
    ranks = Ranks()
    opened = open_sockets() - before
    dist.all_reduce(torch.zeros(1))  # no rank talks before all have counted
    kept = dist.group.WORLD.bound_device_id, os.environ.get("TORCH_GLOO_LAZY_INIT")
    return opened, ranks.total([1]), kept


def test_the_side_group_connects_no_pair_before_it_talks_and_leaves_the_rest_as_it_was():
    for opened, total, kept in Job(4, sockets_of_a_side_group).results():
        assert opened == 1  # it listens
        assert (total, kept) == ([4], (torch.device("xpu", 0), None))


def test_an_older_intel_stack_takes_ipex_and_ccl(machine):
    machine.has("xpu", lambda: IPEX in sys.modules)
    machine.install(IPEX, "{}.{}.10+xpu".format(*devices._minor(torch.__version__)))
    machine.install(ONECCL)
    assert setup().backend == "ccl"
    assert ONECCL in sys.modules


def test_a_mismatched_ipex_is_never_imported(machine):
    machine.install(IPEX, "2.1.40+xpu", "raise SystemExit")
    with pytest.warns(UserWarning, match="does not match torch"):
        assert setup().backend == "gloo"


def test_xpu_without_a_backend_says_what_to_install(machine):
    machine.has("xpu")
    with pytest.raises(CampaignError, match="no xccl backend"):
        setup()


@pytest.mark.parametrize(
    ("size", "mccl", "expected"),
    [(1, False, ("mps", None)), (8, True, ("mps", "mccl")), (8, False, ("cpu", "gloo"))],
)
def test_mps(machine, size, mccl, expected):
    machine.has("mps")
    os.environ.update(WORLD_SIZE=str(size), RANK="0")
    if mccl:
        machine.install("mccl")
    runtime = setup()
    assert (runtime.device.type, runtime.backend) == expected


def test_virtual_nodes_get_a_device_each_or_else_the_cpu(machine):
    os.environ.update(MASTER_ADDR="127.0.0.1", LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
    machine.has("cuda", count=8)
    assert setup().device == torch.device("cuda", 5)
    machine.has("cuda", count=1)
    with pytest.warns(UserWarning, match="8 ranks cannot share 1 cuda"):
        assert setup().backend == "gloo"


def test_an_override_is_obeyed_or_refused(machine):
    machine.has("cuda")
    os.environ["CAMPAIGN_DEVICE"] = "cpu"
    assert setup().backend == "gloo"
    with pytest.raises(CampaignError, match="finds no such device"):
        setup("xpu")
    with pytest.raises(BadInput, match="unknown device 'tpu'"):
        setup("tpu")


def test_a_bare_mpi_launch_does_not_become_many_lone_trainers(machine):
    os.environ.clear()
    os.environ["OMPI_COMM_WORLD_SIZE"] = "4"
    with pytest.raises(BadInput, match="would train alone"):
        setup()
