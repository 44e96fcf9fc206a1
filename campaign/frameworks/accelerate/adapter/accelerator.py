"""Wraps the methods of `Accelerator` and of its optimizer, as Accelerate has no callbacks for training."""

from __future__ import annotations

import contextlib
import functools
import os
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch

from .step_file import STEP_FILE, parse_step, step_in_name, write_step

if TYPE_CHECKING:
    from campaign.node.trainer.job import TrainerJob
    from campaign.node.trainer.protocol import Capability

_NEEDED = ("_models", "_optimizers", "sync_gradients", "scaler", "device", "is_main_process")
_NOT_FOLLOWED = ("MEGATRON_LM", "XLA")  # they update inside their own step, or have no process group


class AcceleratorAdapter:
    """Counts the updates of the one accelerator that trains. Those made by a trainer pass through."""

    def __init__(self, job: TrainerJob) -> None:
        self._job = job
        self._loop = job.script_loop()
        self._candidates: weakref.WeakSet[Any] = weakref.WeakSet()  # the script's own accelerators
        self._training: Callable[[], Any] = lambda: None  # a weak reference to the one that is followed
        self._norm: Any = None

    def wrap(self, accelerator_class: Any, optimizer_class: Any) -> None:
        hooks = {
            "prepare": self._prepare,
            "backward": self._backward,
            "clip_grad_norm_": self._clip,
            "log": self._log,
            "save_state": self._save,
            "load_state": self._load,
        }
        # Nothing is wrapped if one is missing.
        originals = {name: getattr(accelerator_class, name) for name in hooks}
        create, step = accelerator_class.__init__, optimizer_class.step
        for name, hook in hooks.items():
            setattr(accelerator_class, name, self._loop.hooked(originals[name], hook, self._candidates))

        @functools.wraps(create)
        def __init__(accelerator: Any, *args: Any, **kwargs: Any) -> None:
            create(accelerator, *args, **kwargs)
            with self._job.guard("look at the accelerator"):
                self._add(accelerator)

        @functools.wraps(step)
        def counted_step(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            return self._step(step, optimizer, *args, **kwargs)

        accelerator_class.__init__, optimizer_class.step = __init__, counted_step

    def _add(self, accelerator: Any) -> None:
        if self._job.is_driven() or accelerator.distributed_type in _NOT_FOLLOWED:
            return
        if missing := [name for name in _NEEDED if not hasattr(accelerator, name)]:
            self._loop.stop(f"the accelerator has no {missing[0]}")
        else:
            self._candidates.add(accelerator)

    def _prepare(self, prepare: Callable[..., Any], accelerator: Any, *args: Any, **kwargs: Any) -> Any:
        prepared = prepare(accelerator, *args, **kwargs)
        with self._job.guard("look at the model"):
            if not self._loop.begun:
                self._loop.keep_buffers(_buffers(accelerator))
            elif any(isinstance(each, torch.optim.Optimizer) for each in args):
                self._loop.stop("the script has prepared another optimizer after training began")
        return prepared

    def _follows(self, accelerator: Any, sees_loss: bool) -> bool:
        """Begins at the first batch, so that a script that only infers is never reported."""
        if not self._loop.begun:
            can: set[Capability] = set()
            with self._job.guard("look at the accelerator"):
                # Without a prepared model, nothing keeps the ranks at the same step.
                if self._job.is_driven() or not accelerator._models:
                    self._candidates.discard(accelerator)
                    return False
                can = self._capabilities(accelerator, sees_loss)
            self._training = weakref.ref(accelerator)
            add_up = functools.partial(_add_up, accelerator.device)
            self._loop.begin(leader=accelerator.is_main_process, add_up=add_up, can=can)
        elif accelerator is not self._training():
            self._loop.stop("the script trains with more than one accelerator")
        return accelerator is self._training()

    def _capabilities(self, accelerator: Any, sees_loss: bool) -> set[Capability]:
        optimizers, has_engine = accelerator._optimizers, _has_engine(accelerator)
        has_trained = not has_engine and any(optimizer.state for optimizer in optimizers)
        # An optimizer has state at step 0 if the script has resumed with its own `torch.load`.
        if len(optimizers) != 1 or (has_trained and not self._loop.step):
            self._loop.knows_step = False
        if not sees_loss:
            return {"leave"}
        return {"steps", "leave"} if has_engine else {"steps", "skip", "leave"}

    def _backward(self, backward: Callable[..., Any], accelerator: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._follows(accelerator, sees_loss=True):
            return backward(accelerator, *args, **kwargs)
        self._loop.take_loss(args[0] if args else kwargs.get("loss"))
        if not (_has_engine(accelerator) and accelerator.sync_gradients):
            return backward(accelerator, *args, **kwargs)
        self._loop.before_update()  # DeepSpeed updates within this call
        result = backward(accelerator, *args, **kwargs)
        self._loop.after_update(None, tuple)
        self._loop.learning_rate(next(iter(accelerator._optimizers), None))
        return result

    def _clip(self, clip: Callable[..., Any], accelerator: Any, *args: Any, **kwargs: Any) -> Any:
        norm = clip(accelerator, *args, **kwargs)
        # Reading a sharded norm would be a collective.
        self._norm = None if hasattr(norm, "to_local") else norm
        return norm

    def _step(self, step: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        accelerator = self._updated_by(optimizer)
        if accelerator is None or not self._follows(accelerator, sees_loss=False):
            return step(optimizer, *args, **kwargs)
        if any(_joins(model) for model in accelerator._models):
            self._loop.stop("the ranks may make different numbers of updates")
        result = None
        if not self._loop.before_update():
            result = step(optimizer, *args, **kwargs)
        elif scaler := accelerator.scaler:
            scaler.update(scaler.get_scale())  # so that the next step may unscale its gradients
        # An overflow under loss scaling is routine, and its infinite norm no sign of a divergence.
        norm, self._norm = None if getattr(optimizer, "step_was_skipped", False) else self._norm, None
        self._loop.after_update(norm, functools.partial(_buffers, accelerator))
        self._loop.learning_rate(optimizer)
        return result

    def _log(self, log: Callable[..., Any], accelerator: Any, *args: Any, **kwargs: Any) -> Any:
        given = {**dict(zip(("values", "step"), args)), **kwargs}
        if accelerator is self._training():
            self._loop.metrics(lambda: given.get("values", {}), given.get("step"))
        return log(accelerator, *args, **kwargs)

    def _updated_by(self, optimizer: Any) -> Any:
        """The accelerator whose first optimizer this is, unless it is still accumulating gradients."""
        with self._job.guard("find the optimizer"):
            for accelerator in self._candidates:
                if accelerator._optimizers[:1] == [optimizer] and accelerator.sync_gradients:
                    return accelerator
        return None

    def _save(self, save: Callable[..., Any], accelerator: Any, *args: Any, **kwargs: Any) -> Any:
        if accelerator is not self._training() or self._job.aside:
            return save(accelerator, *args, **kwargs)
        with contextlib.ExitStack() as saving:
            with self._job.guard("follow a save"):
                given: Any = args[0] if args else kwargs.get("output_dir")
                automatic = accelerator.project_configuration.automatic_checkpoint_naming
                path = _automatic_name(accelerator) if automatic else os.fspath(given)
                saving.enter_context(self._loop.save(path, step_in_name(path), "step_"))
                if accelerator.is_main_process and automatic:  # which refuses a folder that exists
                    hook = accelerator.register_save_state_pre_hook(lambda *_: self._note_step(path))
                    saving.callback(hook.remove)
                elif accelerator.is_main_process:
                    self._note_step(path)
            return save(accelerator, *args, **kwargs)

    def _note_step(self, path: str) -> None:
        with self._job.guard("note a checkpoint's step"):
            write_step(path, self._loop.step if self._loop.knows_step else None, self._loop.owner)

    def _load(self, load: Callable[..., Any], accelerator: Any, *args: Any, **kwargs: Any) -> Any:
        folders: list[str] = []  # only Accelerate knows which one a bare `load_state()` takes
        with contextlib.ExitStack() as loading:
            with self._job.guard("follow a load"):
                hook = accelerator.register_load_state_pre_hook(lambda _, folder: folders.append(folder))
                loading.callback(hook.remove)
            result = load(accelerator, *args, **kwargs)
        with self._job.guard("read a checkpoint's step"):
            if self._training() in (None, accelerator):
                self._loop.loaded(folders[0], self._step_of(folders[0]), step_in_name(folders[0]))
                self._loop.keep_buffers(_buffers(accelerator))
        return result

    def _step_of(self, folder: str) -> int | None:
        """None for another run's checkpoint, from which the script may count on, or from 0."""
        step, owner, file = None, None, os.path.join(folder, STEP_FILE)
        if os.path.exists(file):
            with open(file, errors="replace") as stream:
                step, owner = parse_step(stream.read())
        if step is not None and owner == self._loop.owner:
            return step
        is_the_stages = os.path.realpath(folder) == os.path.realpath(os.environ.get("CAMPAIGN_RESUME") or "/")
        return step_in_name(folder) if is_the_stages else None


def _has_engine(accelerator: Any) -> bool:
    return bool(accelerator.distributed_type == "DEEPSPEED")


def _joins(model: Any) -> bool:
    """Under `join_uneven_inputs`, a rank that has run out of data would not answer our sums."""
    return bool(getattr(getattr(model, "_join_config", None), "enable", False))


def _buffers(accelerator: Any) -> Iterator[Any]:
    return (buffer for model in accelerator._models for buffer in model.buffers())


def _automatic_name(accelerator: Any) -> str:
    return os.path.join(accelerator.project_dir, "checkpoints", f"checkpoint_{accelerator.save_iteration}")


def _add_up(device: Any, numbers: list[float]) -> list[float]:
    if not torch.distributed.is_initialized() or torch.distributed.get_world_size() == 1:
        return numbers
    tensor = torch.tensor(numbers, dtype=torch.float32, device=device)
    torch.distributed.all_reduce(tensor)
    return tensor.tolist()
