"""Which device and collective backend this installation can use."""

import atexit
import importlib
import importlib.metadata
import logging
import os
import re
import sys
import warnings
from typing import Any

import torch
import torch.distributed as dist

from campaign.base.errors import BadInput, CampaignError

KINDS = ("cuda", "xpu", "mps", "cpu")

_IPEX = ("intel_extension_for_pytorch", "intel_extension_for_pytorch")
_ONECCL = ("oneccl_bind_pt", "oneccl_bindings_for_pytorch")

log = logging.getLogger(__name__)


def choose_kind(wanted: str, world_size: int) -> str:
    """`wanted` is `auto`, `rocm` or one of KINDS."""
    if wanted == "auto":
        kind = next(kind for kind in KINDS if _available(kind))
        return "cpu" if kind == "mps" and world_size > 1 and not _import("mccl") else kind
    kind = "cuda" if wanted == "rocm" else wanted
    if kind not in KINDS:
        raise BadInput(f"unknown device {wanted!r}: choose auto, rocm, {', '.join(KINDS)}")
    if not _available(kind):
        raise CampaignError(f"{wanted} was asked for, but torch {torch.__version__} finds no such device")
    return kind


def choose_backend(kind: str, world_size: int) -> str | None:
    if kind == "cuda":
        return "nccl"  # on ROCm this is RCCL
    if kind == "xpu":
        return _intel_backend()
    if kind == "mps":
        if world_size > 1 and not _import("mccl"):
            raise CampaignError("several ranks on mps need the mccl package; or set CAMPAIGN_DEVICE=cpu")
        return "mccl" if world_size > 1 else None
    return "gloo"


def prepare_backend(kind: str, backend: str | None) -> None:
    """Do what has to precede `init_process_group`, whoever chose the backend."""
    if kind == "xpu":
        # oneCCL's asynchronous collectives hang FSDP2 with tensor parallelism.
        os.environ.setdefault("CCL_OP_SYNC", "1")
    if backend in ("xccl", "ccl") and os.environ.get("CCL_KVS_MODE") == "mpi":
        _start_mpi()
    if backend == "ccl" and not _import_oneccl():
        raise CampaignError(f"the ccl backend needs {_ONECCL[1]} for torch {torch.__version__}")
    if backend == "mccl" and not _import("mccl"):
        raise CampaignError("the mccl backend needs the mccl package")


def _start_mpi() -> None:
    """In this mode oneCCL calls MPI before it initialises it, which aborts the first collective."""
    if "mpi4py.MPI" in sys.modules:
        return
    try:
        importlib.import_module("mpi4py").rc.finalize = False
        atexit.register(_finish_mpi, importlib.import_module("mpi4py.MPI"))
    except (ImportError, OSError, RuntimeError) as error:
        raise CampaignError(
            f"CCL_KVS_MODE=mpi needs MPI to be started, and mpi4py cannot do that ({error}): "
            "install mpi4py, or set CCL_KVS_MODE=pmi in the stage's `env`"
        ) from None


def _finish_mpi(mpi: Any) -> None:
    """That waits for all ranks, so one that has failed, and left its process group up, must not."""
    if not dist.is_initialized() and not mpi.Is_finalized():
        mpi.Finalize()


def _available(kind: str) -> bool:
    if kind == "xpu":
        # Older stacks have an XPU only once IPEX has registered it.
        return torch.xpu.is_available() or (_import_matching(*_IPEX) and torch.xpu.is_available())
    return bool(torch.get_device_module(kind).is_available())


def _intel_backend() -> str:
    if hasattr(dist, "is_xccl_available") and dist.is_xccl_available():
        return "xccl"
    if _import_oneccl():
        return "ccl"
    raise CampaignError(
        f"torch {torch.__version__} has no xccl backend and no matching {_ONECCL[1]} is installed: "
        "use an XPU build of torch 2.8 or later"
    )


def _import_oneccl() -> bool:
    _import_matching(*_IPEX)  # the bindings' XPU library links against it
    return _import_matching(*_ONECCL)


def _import_matching(distribution: str, module: str) -> bool:
    """Import an Intel extension only under the torch it was built for: under another it ends the process."""
    try:
        version = importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        log.debug("%s is not installed.", distribution)
        return False
    if _minor(version) != _minor(torch.__version__):
        warnings.warn(
            f"not using {module} {version}: it does not match torch {torch.__version__}", stacklevel=2
        )
        return False
    return _import(module)


def _import(module: str) -> bool:
    try:
        importlib.import_module(module)
    except (ImportError, OSError) as error:
        if getattr(error, "name", None) != module:
            warnings.warn(f"not using {module}: {error}", stacklevel=2)
        log.debug("Cannot import %s: %s", module, error)
        return False
    return True


def _minor(version: str) -> list[str]:
    return re.findall(r"\d+", version)[:2]
