"""Has the Trainer's own code write a checkpoint of an earlier moment, on any rank and with no collective.

It runs on a shallow copy of the trainer that takes itself for rank 0, since training may still be using the
real one. So the files are those of the installed version, and of a subclass.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import types
from typing import Any, NamedTuple

import torch

from .patches import do_nothing, replaced
from .saves import save_trainer

_FIRST_RANK = {"process_index": 0, "local_process_index": 0}


class SavedState(NamedTuple):
    """What stands in for the trainer's present state."""

    fields: dict[str, Any]  # of `TrainerState`
    buffers: dict[str, torch.Tensor]
    groups: list[dict[str, Any]]  # the optimizer's settings
    scheduler: dict[str, Any]
    scaler: dict[str, Any] | None
    attributes: dict[str, Any]  # of the trainer


class _Overlay:
    """An object with some of its attributes replaced, for this reader only."""

    def __init__(self, target: Any, **values: Any) -> None:
        vars(self).update(values, _target=target)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._target, name)


def write_as_first_rank(trainer: Any, saved: SavedState, path: str) -> None:
    """All but the files that each rank has of its own."""
    stand_in = _stand_in(trainer, saved)
    with contextlib.ExitStack() as undo:
        for module in trainer.model.modules():  # or `save_pretrained` asks torch, and writes nothing
            undo.enter_context(
                replaced(module, should_save_on_this_rank=lambda is_main_process: is_main_process)
            )
        save_trainer(stand_in, types.MethodType(type(trainer)._save_checkpoint, stand_in), path)


def _stand_in(trainer: Any, saved: SavedState) -> Any:
    def save_model(output_dir: str | None = None, state_dict: Any = None) -> None:
        weights = trainer.model.state_dict() if state_dict is None else state_dict
        weights.update({name: buffer for name, buffer in saved.buffers.items() if name in weights})
        type(trainer)._save(stand_in, output_dir, state_dict=weights)

    def optimizer_state() -> dict[str, Any]:
        live = trainer.optimizer.state_dict()
        groups = [now | then for now, then in zip(live["param_groups"], saved.groups)]
        return {**live, "param_groups": groups}

    args = copy.copy(trainer.args)
    args.distributed_state = copy.copy(args.distributed_state)
    vars(args.distributed_state).update(_FIRST_RANK)
    flags = {"is_local_process_zero": True, "is_world_process_zero": True}
    stand_in = object.__new__(type(trainer))
    vars(stand_in).update(vars(trainer) | saved.attributes)
    vars(stand_in).update(
        args=args,
        state=dataclasses.replace(trainer.state, **saved.fields, **flags),
        # The callbacks' states are among the fields already, so it must find none to export.
        callback_handler=_Overlay(trainer.callback_handler, callbacks=[]),
        control=_Overlay(trainer.control),
        optimizer=_Overlay(trainer.optimizer, state_dict=optimizer_state),
        lr_scheduler=_Overlay(trainer.lr_scheduler, state_dict=lambda: saved.scheduler),
        accelerator=_Overlay(
            trainer.accelerator,
            **_FIRST_RANK,
            is_main_process=True,
            is_local_main_process=True,
            wait_for_everyone=do_nothing,
            scaler=trainer.accelerator.scaler
            and _Overlay(trainer.accelerator.scaler, state_dict=lambda: saved.scaler),
        ),
        store_flos=do_nothing,
        _save_rng_state=do_nothing,
        _save=save_model,
    )
    return stand_in
