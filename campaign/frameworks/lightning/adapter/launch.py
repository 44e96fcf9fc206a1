"""Makes Lightning take its ranks from the job's launcher, and leave the queue to the job."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable
from typing import Any

_NOT_FINISHED = 75
_PER_NODE = "CAMPAIGN_LIGHTNING_RANKS_PER_NODE"
_DATA_PARALLEL = ("auto", "ddp", "fsdp", "deepspeed")  # how those strategies' names begin


def note_ranks_per_node() -> None:
    """`LOCAL_WORLD_SIZE` is removed when Lightning starts ranks of its own, which must decide alike."""
    if "LOCAL_WORLD_SIZE" in os.environ:
        os.environ.setdefault(_PER_NODE, os.environ["LOCAL_WORLD_SIZE"])


def _ranks_per_node() -> int | None:
    """How many the job has started on each node. None where the command has a launcher of its own."""
    if "TORCHELASTIC_RUN_ID" in os.environ or _PER_NODE not in os.environ:
        return None
    return int(os.environ[_PER_NODE])


def _nodes() -> int:
    return int(os.environ.get("NNODES", "1"))


def _has_own_srun() -> bool:
    per_node = _ranks_per_node()
    return int(os.environ.get("SLURM_STEP_NUM_TASKS", "1")) > (_nodes() * per_node if per_node else 1)


def under_own_srun(detect: Callable[[], bool]) -> bool:
    """Slurm's variables describe the ranks only if the command has called `srun` itself.

    Otherwise they count spare nodes, or one task where Lightning is to start several.
    """
    return _has_own_srun() and detect()


def place_ranks(original: Callable[..., None], connector: Any, /, *arguments: Any, **named: Any) -> None:
    """Fill in `devices` and `num_nodes` from the stage, where the script has left them at their defaults."""
    per_node = None if _has_own_srun() else _ranks_per_node()
    strategy = named.get("strategy")
    is_parallel = (
        strategy.startswith(_DATA_PARALLEL)
        if isinstance(strategy, str)
        else hasattr(strategy, "parallel_devices")
    )
    if per_node and is_parallel:
        if named.get("devices") == "auto" and per_node > 1:
            named["devices"] = per_node
        if named.get("num_nodes") == 1 and (named.get("devices") != 1 or strategy != "auto"):
            named["num_nodes"] = _nodes()
    original(connector, *arguments, **named)


def check_ranks(trainer: Any) -> None:
    """Ranks that train apart cannot take an order together."""
    started = _nodes() * (_ranks_per_node() or 0)
    if trainer.world_size < started:
        raise ValueError(
            f"the stage starts {started} ranks, and the Trainer's devices and num_nodes "
            f"make {trainer.world_size}"
        )


def never_requeue(original: Callable[[Any], None], connector: Any) -> None:
    """The job has queued its successor already."""
    environment = connector.trainer._accelerator_connector.cluster_environment
    if getattr(environment, "auto_requeue", False):
        environment.auto_requeue = False
    original(connector)


def spawn(original: Callable[..., Any], launcher: Any, /, *arguments: Any, **named: Any) -> Any:
    """In the parent of spawned ranks: pass on a request to leave, and leave when they do."""
    handlers = {}
    # A forked rank would inherit the handler.
    if threading.current_thread() is threading.main_thread() and launcher._start_method == "spawn":
        for number in (signal.SIGTERM, signal.SIGUSR1):
            if signal.getsignal(number) == signal.SIG_DFL:
                handlers[number] = signal.signal(number, lambda received, _: launcher.kill(received))
    try:
        return original(launcher, *arguments, **named)
    except Exception as error:
        if getattr(error, "exit_code", None) == _NOT_FINISHED:
            raise SystemExit(_NOT_FINISHED) from None
        raise
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def release_children(trainer: Any) -> None:
    """Before leaving. Lightning kills rank 0 once a rank that it started has exited with anything but 0."""
    getattr(trainer.strategy.launcher, "procs", []).clear()
