"""Loads and saves through torchtitan's own checkpoint manager, so that every checkpoint is in its format."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch.distributed.checkpoint.api import CheckpointException

from .parts import TitanParts
from .patching import replaced, require

if TYPE_CHECKING:
    from campaign.node.trainer.job import TrainerJob

NEWEST = -1  # as torchtitan's `load_step`
_NO_FOLDER = os.path.join(os.devnull, "none")  # 0.2 ignores `initial_load_path` if its folder exists
_INDEXES = {".metadata", "metadata.pkl"}


class TitanCheckpoints:
    """The checkpoints of one training: what it starts from, the script's own saves, and ordered ones."""

    def __init__(self, parts: TitanParts, job: TrainerJob) -> None:
        self._parts, self._job = parts, job
        self._enabled = parts.manager is not None and getattr(parts.manager, "enable", True)
        manager: Any = parts.manager if self._enabled else parts.new_manager()
        self._manager: Any = manager
        require(manager, "load", "save", "folder", "initial_load_path", "last_save_model_only", "save_future")
        require(manager, "_should_save", "_create_checkpoint_id", "_find_load_step")
        require(manager, "_purge_stale_checkpoints", "maybe_wait_for_staging")
        self._load, self._save = manager.load, manager.save  # before they are wrapped
        self._script_saves = self._enabled and not getattr(manager, "load_only", False)
        self._can_link = self._script_saves and "://" not in manager.folder
        self.run = job.new_run(manager.folder if self._can_link else None)

    def load(self, script_load: Callable[[], Any], step: int) -> Any:
        """In place of the script's load of `step`."""
        if not self.run.is_first:
            return script_load()
        manager, named = self._manager, None
        found = manager._find_load_step() if self._enabled and step == NEWEST else step
        if self._enabled and found > 0:  # step 0 is a seed checkpoint: weights to start from, and no progress
            named = manager._create_checkpoint_id(found)
        parent = self.run.start_from
        if named and "://" in named:
            chosen = (self.run.resume_from(None) if step == NEWEST else None) or named
        else:
            chosen = self.run.resume_from(named, means_newest=step == NEWEST)
        if chosen:
            if parent:
                self._say(f"This branch does not start from {parent}, as its script resumes from {chosen}.")
            if excluded := getattr(manager, "exclude_from_loading", None):
                self._say(f"As configured, these start afresh at every resume: {', '.join(excluded)}.")
            loaded = script_load() if chosen == named else self._load_path(chosen, model_only=False)
        elif parent and not self._script_loads(parent):
            loaded = self._load_path(parent, model_only=True)
        elif not self._enabled:
            loaded = script_load()
        elif found == 0 or os.path.isdir(manager._create_checkpoint_id(0)):
            loaded = self._load(step=0)
        else:
            with replaced(manager, folder=_NO_FOLDER):
                loaded = self._load(step=NEWEST)
        if self._can_link:
            manager.folder = self.run.save_folder
        return loaded

    def _say(self, text: str) -> None:
        if self._parts.leads:
            self._job.say(text)

    def _script_loads(self, path: str) -> bool:
        """A script that names the branch's parent itself also says how much of it to load."""
        own = self._manager.initial_load_path
        return bool(own) and os.path.realpath(own) == os.path.realpath(path)

    def _load_path(self, path: str, model_only: bool) -> bool:
        manager, names = self._manager, set(os.listdir(path))
        in_hf = not names & _INDEXES and any(name.endswith(".safetensors") for name in names)
        with replaced(
            manager,
            folder=_NO_FOLDER,
            initial_load_path=path,
            initial_load_model_only=model_only,
            initial_load_in_hf=in_hf,
            initial_load_in_hf_quantized=False,
            sd_adapter=self._parts.hf_converter() if in_hf else None,
        ):
            if self._load(step=NEWEST) is False:
                raise RuntimeError(f"torchtitan did not load {path}, so its weights would be random")
        return True

    def script_save(self, save: Callable[..., Any], curr_step: int, last_step: bool = False) -> Any:
        """In place of the manager's `save`, which the loop calls after every step."""
        manager, path = self._manager, None
        if self._script_saves and not self._job.aside:
            with self._job.guard("follow a save"):
                if manager._should_save(curr_step, last_step):
                    path = manager._create_checkpoint_id(curr_step)
        if path is None:
            return save(curr_step, last_step=last_step)
        if not self._can_link or (last_step and manager.last_save_model_only):
            with self.run.phase("save"):
                return save(curr_step, last_step=last_step)
        # The job trusts a save in the background only once its index is there, so an old index must not show.
        overwrites = self._parts.leads and any(
            os.path.exists(os.path.join(path, index)) for index in _INDEXES
        )
        with self.run.own_save(curr_step, path, _name(curr_step)):
            saved = save(curr_step, last_step=last_step)
            if overwrites:
                self.wait_for_save()
        return saved

    def wait_for_save(self) -> None:
        """Until the save in the background, if any, is written. Raises if it has failed."""
        manager = self._manager
        manager.maybe_wait_for_staging()
        written, manager.save_future = manager.save_future, None
        if written:
            with self.run.phase("save"):
                written.result()

    def export_again(self, step: int) -> None:
        """A loop that resumes at its last step saves nothing, and its export may have been set aside."""
        if self._script_saves and self._manager.last_save_model_only:
            self._manager.save(step, last_step=True)

    def save_as_ordered(self, step: int) -> None:
        self.wait_for_save()
        self.run.save(step, _name(step), lambda path: self._write(step, path))

    def _write(self, step: int, path: str) -> None:
        """A full checkpoint at `path`, which `keep_latest_k` does not count. Returns when it is written."""
        manager = self._manager
        try:
            with replaced(
                manager,
                _should_save=lambda *_, **__: True,
                _create_checkpoint_id=lambda *_, **__: path,
                _purge_stale_checkpoints=lambda *_, **__: None,
            ):
                self._save(step)
            self.wait_for_save()
        except CheckpointException as error:  # not an `Exception`, so it would end the training
            raise OSError("; ".join({str(cause) for cause, _ in error.failures.values()})) from error


def _name(step: int) -> str:
    return f"step-{step}"
