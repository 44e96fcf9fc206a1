"""The part of the doctor's rank that needs torch: devices, a collective and our checkpointer."""

import contextlib
import functools
import glob
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import torch.distributed as dist

from campaign.doctor.reports import RankReport
from campaign.node import traffic
from campaign.train.measuring import measure_all_reduce, measure_products
from campaign.train.runtime import Runtime, setup

Tell = Callable[[RankReport], None]

_DEVICE_MASKS = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ZE_AFFINITY_MASK")
_RDMA_DEVICES = ("/sys/class/infiniband/*", "/sys/class/cxi/*")


def measure(tell: Tell, checkpoints: Path) -> Callable[[], None]:
    """Goes through each `TorchPart`. Returns a collective for the ranks to wait in."""
    tell({"reached": "setup", "torch": str(torch.__version__)})
    runtime = setup()
    tell({"reached": "product", "backend": runtime.backend})
    tell(_describe(runtime.device))
    product = measure_products(runtime.device)
    tell({"reached": "all-reduce", "flops": product.flops, "wrong_on": product.wrong_on})
    if runtime.world_size > 1:
        before, reading, after = _tcp_bytes(), measure_all_reduce(runtime.device), _tcp_bytes()
        tell(
            {
                "bandwidth": reading.bandwidth,
                "payload": reading.payload,
                "tcp_bytes": None if after is None else after - (before or 0),
                "rdma": sorted(Path(path).name for pattern in _RDMA_DEVICES for path in glob.glob(pattern)),
            }
        )
    tell({"reached": "checkpointer"})
    _use_checkpointer(runtime, tell, checkpoints, save=True)
    return _meet(runtime, tell)


def reload(tell: Tell, checkpoints: Path) -> Callable[[], None]:
    """Takes the devices again after a rank was killed on them, and loads what `measure` saved."""
    tell({"reached": "setup"})
    runtime = setup()
    tell({"reached": "checkpointer"})
    _use_checkpointer(runtime, tell, checkpoints, save=False)
    return _meet(runtime, tell)


def _meet(runtime: Runtime, tell: Tell) -> Callable[[], None]:
    """No rank may be killed before all have written their reports."""
    all_reduce = functools.partial(_all_reduce, runtime)
    all_reduce()
    tell({"reached": "done"})
    all_reduce()
    return all_reduce


def _all_reduce(runtime: Runtime) -> None:
    if runtime.world_size > 1:
        value = torch.ones(1, device=runtime.device)
        dist.all_reduce(value)
        value.item()


def _describe(device: torch.device) -> RankReport:
    if device.index is None:
        return {"device": device.type, "device_name": device.type, "device_count": 1}
    module = torch.get_device_module(device.type)
    properties = module.get_device_properties(device.index)
    identity = [device.index, getattr(properties, "uuid", None), *map(os.environ.get, _DEVICE_MASKS)]
    return {
        "device": device.type,
        "device_name": properties.name,
        "device_count": module.device_count(),
        "device_identity": " ".join(map(str, identity)),
    }


def _tcp_bytes() -> int | None:
    if not (carried := traffic.carried()):
        return None
    return sum(carried.get(inode, 0) for inode in traffic.sockets_of(os.getpid()))


def _use_checkpointer(runtime: Runtime, tell: Tell, folder: Path, save: bool) -> None:
    try:
        from campaign.train.checkpointer import Checkpointer
    except (ImportError, SyntaxError) as error:
        tell({"no_checkpointer": f"{type(error).__name__}: {error}"})
        return
    weights = torch.linspace(-1, 1, 256 * 256).reshape(256, 256)
    model = torch.nn.Linear(256, 256, bias=False, device=runtime.device)
    with _outside_the_campaign(), Checkpointer(model, folder=folder) as checkpointer:
        if save:
            model.weight.data.copy_(weights)
            began = time.monotonic()
            checkpointer.save(1)
            checkpointer.wait()
            tell({"checkpointer_seconds": time.monotonic() - began})
        else:
            step = checkpointer.load()
            tell({"checkpointer_loaded": step == 1 and torch.equal(model.weight.data.cpu(), weights)})


@contextlib.contextmanager
def _outside_the_campaign() -> Iterator[None]:
    """The stage's own checkpoints are plain files, which any Python can write. These are kept apart."""
    ours = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith("CAMPAIGN_")}
    try:
        yield
    finally:
        os.environ.update(ours)
