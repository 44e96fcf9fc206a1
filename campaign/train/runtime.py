"""One call that prepares a rank on any vendor's hardware."""

import os
import warnings
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from campaign.base.errors import BadInput
from campaign.train import devices

_LAUNCHER_SIZES = ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "PALS_LOCAL_SIZE")
_LOOPBACK = ("127.", "localhost", "::1")


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    backend: str | None  # None for a lone process on MPS, which has no process group
    rank: int
    world_size: int
    local_rank: int


def setup(device: str | None = None, backend: str | None = None, *, timeout: float = 1800) -> Runtime:
    """Select this rank's device and join the process group, unless there is one already.

    An argument beats `CAMPAIGN_DEVICE` or `CAMPAIGN_BACKEND`, which beat detection. `timeout` is in seconds.
    """
    rank, world_size = _position()
    local_rank = int(os.environ.get("LOCAL_RANK") or 0)
    wanted = (device or os.environ.get("CAMPAIGN_DEVICE") or "auto").lower()
    chosen = _select(wanted, rank if _virtual_nodes(world_size) else local_rank, world_size)

    if dist.is_initialized():
        return Runtime(chosen, str(dist.get_backend()), rank, world_size, local_rank)
    backend = backend or os.environ.get("CAMPAIGN_BACKEND") or devices.choose_backend(chosen.type, world_size)
    devices.prepare_backend(chosen.type, backend)
    if backend:
        dist.init_process_group(
            backend,
            store=dist.HashStore() if world_size == 1 else None,  # type: ignore[attr-defined]
            rank=rank,
            world_size=world_size,
            timeout=timedelta(seconds=timeout),
        )
    return Runtime(chosen, backend, rank, world_size, local_rank)


def _position() -> tuple[int, int]:
    if dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    if os.environ.get("RANK") and os.environ.get("WORLD_SIZE"):
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    for name in ("WORLD_SIZE", *_LAUNCHER_SIZES):
        if int(os.environ.get(name) or 1) > 1:
            raise BadInput(
                f"{name} is {os.environ[name]} but RANK and WORLD_SIZE are not both set, so every process "
                "would train alone: start the program with campaign or torchrun"
            )
    return 0, 1


def _virtual_nodes(world_size: int) -> bool:
    """Whether several nodes are really this one machine, as on the local site."""
    on_this_node = int(os.environ.get("LOCAL_WORLD_SIZE") or world_size)
    return on_this_node < world_size and os.environ.get("MASTER_ADDR", "").startswith(_LOOPBACK)


def _select(wanted: str, position: int, world_size: int) -> torch.device:
    kind = devices.choose_kind(wanted, world_size)
    if kind in ("cpu", "mps"):
        return torch.device(kind)
    module = torch.get_device_module(kind)
    count = module.device_count()
    if wanted == "auto" and _virtual_nodes(world_size) and count < world_size:
        warnings.warn(f"using the CPU: {world_size} ranks cannot share {count} {kind} devices", stacklevel=3)
        return torch.device("cpu")
    # A launcher that binds devices shows each rank only its own.
    module.set_device(position % count)
    return torch.device(kind, position % count)
