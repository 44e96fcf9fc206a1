"""Follows a script that drives DeepSpeed's engine itself. It runs inside the trainer.

The engine has no callbacks, so its methods are wrapped. Steps are the engine's `global_steps`.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import re
import weakref
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from campaign.node.trainer.job import TrainerJob
    from campaign.node.trainer.protocol import Capability

_LAST_NUMBER = re.compile(r"(\d+)\D*$")
_NEEDED = ("global_steps", "device", "module", "optimizer")
_BUILDS_ENGINES = "accelerate"  # whose own adapter follows them


def install(module: ModuleType, job: TrainerJob) -> None:
    if hasattr(module, "OpBuilder"):
        _report_compiles(module.OpBuilder, job)
    else:
        EngineAdapter(job).wrap(module.DeepSpeedEngine)


def _report_compiles(builder: Any, job: TrainerJob) -> None:
    """DeepSpeed builds its C++ ops when it first needs them, which takes minutes."""
    build = builder.jit_load

    @functools.wraps(build)
    def jit_load(*args: Any, **kwargs: Any) -> Any:
        with contextlib.nullcontext() if job.is_driven(_BUILDS_ENGINES) else job.phase("compile"):
            return build(*args, **kwargs)

    builder.jit_load = jit_load


class EngineAdapter:
    """Follows the one engine that trains. Those without an optimizer, or of a trainer, pass through."""

    def __init__(self, job: TrainerJob) -> None:
        self._job = job
        self._engines: weakref.WeakSet[Any] = weakref.WeakSet()
        self._loop = job.script_loop()

    def wrap(self, engine_class: Any) -> None:
        hooks = {
            "backward": self._backward,
            "_take_model_step": self._update,  # all that `step` and a pipeline's `train_batch` share
            "save_checkpoint": self._save,
            "load_checkpoint": self._load,
        }
        # Nothing is wrapped if one is missing.
        originals = {name: getattr(engine_class, name) for name in hooks}
        for name, hook in hooks.items():
            setattr(engine_class, name, self._loop.hooked(originals[name], hook, self._engines))
        create = engine_class.__init__

        @functools.wraps(create)
        def __init__(engine: Any, *args: Any, **kwargs: Any) -> None:
            create(engine, *args, **kwargs)
            with self._job.guard("look at the engine"):
                self._add(engine)

        engine_class.__init__ = __init__

    def _add(self, engine: Any) -> None:
        if getattr(engine, "basic_optimizer", None) is None or self._job.is_driven(_BUILDS_ENGINES):
            return
        if missing := [name for name in _NEEDED if not hasattr(engine, name)]:
            self._loop.stop(f"the engine has no {missing[0]}")
        elif self._engines or self._loop.begun:
            self._loop.stop("the script trains more than one engine")
            self._engines.clear()
        else:
            self._engines.add(engine)
            self._loop.keep_buffers(engine.module.buffers())

    def _begin(self, engine: Any, sees_loss: bool) -> None:
        if self._loop.begun:
            return
        if self._job.is_driven():
            self._engines.clear()
            return
        can: set[Capability] = set()
        with self._job.guard("look at the engine"):
            if engine.global_steps != self._loop.step:  # the script has set it
                self._loop.loaded(None, engine.global_steps, None)
            can = _capabilities(engine, sees_loss)
        leader = not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0
        self._loop.begin(leader=leader, add_up=functools.partial(_add_up, engine.device), can=can)

    def _backward(self, backward: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
        self._begin(engine, sees_loss=True)
        self._loop.take_loss(args[0] if args else kwargs.get("loss"))
        return backward(engine, *args, **kwargs)

    def _update(self, update: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
        # Only a pipeline's last stage has a loss. Elsewhere the script has called `loss.backward()` itself.
        self._begin(engine, sees_loss=getattr(engine, "pipeline_parallelism", False))
        if engine.global_steps != self._loop.step:
            self._loop.loaded(None, engine.global_steps, None)
        with (
            _without_step(engine.basic_optimizer) if self._loop.before_update() else contextlib.nullcontext()
        ):
            result = update(engine, *args, **kwargs)
        norm = None
        with self._job.guard("read the gradient norm"):
            # An overflow under loss scaling is routine, and its infinite norm no sign of a divergence.
            norm = None if getattr(engine.optimizer, "overflow", False) else engine.get_global_grad_norm()
        self._loop.after_update(norm, engine.module.buffers)
        self._loop.learning_rate(engine.basic_optimizer)
        return result

    def _save(self, save: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
        saving: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        with self._job.guard("follow a save"):
            given = inspect.signature(save).bind(engine, *args, **kwargs).arguments
            tag = f"global_step{engine.global_steps}" if given.get("tag") is None else str(given["tag"])
            saving = self._loop.save(os.path.join(given["save_dir"], tag), _number_in(tag), "global_step")
        with saving:
            return save(engine, *args, **kwargs)

    def _load(self, load: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
        result = load(engine, *args, **kwargs)
        with self._job.guard("follow a load"):
            folder = result[0] and os.path.dirname(result[0])
            if self._loop.begun or engine.global_steps or not folder:  # else it took only the weights
                self._loop.loaded(
                    folder, engine.global_steps, folder and _number_in(os.path.basename(folder))
                )
            if not self._loop.begun:
                self._loop.keep_buffers(engine.module.buffers())
        return result


def _capabilities(engine: Any, sees_loss: bool) -> set[Capability]:
    can: set[Capability] = set()
    if sees_loss:
        can.add("steps")
    # With offloading, and with Muon, DeepSpeed changes weights or state outside the optimizer's `step`.
    uses_muon = any(group.get("use_muon") for group in engine.basic_optimizer.param_groups)
    if sees_loss and not uses_muon and not _offloads(engine):
        can.add("skip")
    saves_in_background = getattr(engine.checkpoint_engine, "is_decoupled", None)
    if not (saves_in_background and saves_in_background()):
        can.add("leave")
    return can


def _offloads(engine: Any) -> bool:
    offload = engine.zero_offload_optimizer()
    return offload is not None and offload.device != "none"


@contextlib.contextmanager
def _without_step(optimizer: Any) -> Iterator[None]:
    """The engine does all else as ever: it clears the gradients, counts, and steps the scheduler."""
    patched = vars(optimizer).get("step")  # torch's schedulers put their own there
    optimizer.step = lambda *args, **kwargs: None
    try:
        yield
    finally:
        del optimizer.step
        if patched:
            optimizer.step = patched


def _number_in(tag: str) -> int | None:
    match = _LAST_NUMBER.search(tag)
    return int(match[1]) if match else None


def _add_up(device: Any, numbers: list[float]) -> list[float]:
    if not torch.distributed.is_initialized() or torch.distributed.get_world_size() == 1:
        return numbers
    tensor = torch.tensor(numbers, dtype=torch.float32, device=device)
    torch.distributed.all_reduce(tensor)
    return tensor.tolist()
