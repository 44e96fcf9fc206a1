"""Which checkpoint a fit starts from, and what ModelCheckpoint must remember of earlier attempts."""

from __future__ import annotations

import glob
import inspect
import os
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .position import KEY, VERSION, LoopPosition

if TYPE_CHECKING:
    from campaign.node.trainer.job import TrainerJob
    from campaign.node.trainer.run import TrainingRun

_WEIGHT_FILES = ("*.ckpt", "*.pt", "*.pth")


class FitStart:
    """Chooses between the script's checkpoint, the job's and a branch's parent, and loads it."""

    def __init__(self, job: TrainerJob, trainer: Any) -> None:
        self._job, self._trainer = job, trainer
        self.position: LoopPosition | None = None  # of the checkpoint that was loaded
        self.path: str | None = None
        self._means_newest = self._loading_ours = self._loading = False
        self._with_folder = [each for each in model_checkpoints(trainer) if each.dirpath is not None]

    def parse(self, parse: Callable[[Any], Any], asked: Any) -> Any:
        """What the script's `ckpt_path` names. Under Slurm, None would name any `hpc_ckpt` that is there."""
        self._means_newest = asked in (None, "last", "hpc")
        if asked == "hpc":
            return self._trainer._checkpoint_connector._hpc_resume_path
        path = parse(asked)
        return None if asked is None and os.path.basename(path or "").startswith("hpc_ckpt_") else path

    def allow_own_config(self) -> None:
        """LightningCLI refuses to start beside a `config.yaml`, even one that an earlier attempt wrote."""
        trainer = self._trainer
        if os.environ.get("CAMPAIGN_ATTEMPT", "1") == "1" and not os.environ.get("CAMPAIGN_RESUME"):
            return
        for callback in trainer.callbacks:
            if hasattr(callback, "config_filename") and not getattr(callback, "overwrite", True):
                folder, is_own = trainer.log_dir, bool(os.environ.get("CAMPAIGN_RESUME"))
                with self._job.guard("read LightningCLI's config"):
                    is_own = is_own or (trainer.is_global_zero and _has_same_config(callback, folder))
                callback.overwrite = trainer.strategy.broadcast(is_own)

    def folders(self) -> list[str]:
        callbacks = model_checkpoints(self._trainer)
        return [os.fspath(each.dirpath) for each in callbacks if is_local(each.dirpath)]

    def load(self, run: TrainingRun, load: Callable[..., None], named: Any, *rest: Any, **more: Any) -> None:
        chosen, folders = named, self.folders()
        with self._job.guard("choose a checkpoint"):
            if named is None or is_local(named):
                chosen = run.resume_from(named, self._means_newest or is_newest_own(named, folders))
            if folders and run.save_folder and run.save_folder != folders[0]:  # another stage's
                for number, callback in enumerate(model_checkpoints(self._trainer)):
                    callback.dirpath = os.path.join(run.save_folder, f"own-{number}")
        self.path = chosen
        self._loading, self._loading_ours = True, bool(chosen) and chosen == os.environ.get("CAMPAIGN_RESUME")
        try:
            if self._loading_ours:
                load(chosen, **trusting(load))
            else:
                load(chosen, *rest, **more)
        finally:
            self._loading = False
        if chosen is None and run.start_from:
            load_weights(self._trainer, run.start_from)
        if self._loading_ours:
            with self._job.guard("restore ModelCheckpoint"):
                for callback in model_checkpoints(self._trainer):
                    match_disk(callback)
                run.save_folder = next(iter(self.folders()), None)

    def say_if_inexact(self) -> None:
        trainer = self._trainer
        if not (self.path and trainer.is_global_zero):
            return
        if self.position is None:
            self._job.say(
                f"{self.path} does not say where in its data training stood. "
                "If that was in mid-epoch, Lightning repeats some batches and leaves out others."
            )
        elif len(self.position["ranks"]) != trainer.world_size:
            self._job.say(
                f"{self.path} was saved by {len(self.position['ranks'])} ranks, and there are now "
                f"{trainer.world_size}. The rest of this epoch may repeat some batches and leave out others."
            )

    def read(self, checkpoint: dict[str, Any]) -> None:
        """Called with each checkpoint that is loaded, before the callbacks get their states."""
        if not self._loading:
            return
        with self._job.guard("read the checkpoint"):
            position = checkpoint.get(KEY)
            if position and position["version"] == VERSION:
                # An early stop ends this stage's training, and not one that goes on from its checkpoint.
                position["should_stop"] = position["should_stop"] and self._loading_ours
                self.position = position
            if self._loading_ours:
                callbacks = model_checkpoints(self._trainer)
                keep_folders([each for each in callbacks if each not in self._with_folder], checkpoint)


def model_checkpoints(trainer: Any) -> list[Any]:
    return [callback for callback in trainer.checkpoint_callbacks if hasattr(callback, "best_k_models")]


def is_local(path: Any) -> bool:
    return path is not None and "://" not in os.fspath(path)


def is_newest_own(path: Any, folders: list[str]) -> bool:
    """Whether the script has picked the newest of its own saves, in this `version_N` folder or another."""
    if not is_local(path) or not os.path.exists(path):
        return False
    folder = os.path.realpath(os.path.dirname(os.path.abspath(path)))
    if _less_version(folder) not in [_less_version(os.path.realpath(each)) for each in folders]:
        return False
    if os.path.basename(path).startswith("last"):
        return True
    saves = glob.glob(os.path.join(glob.escape(folder), "*.ckpt"))
    others = (each for each in saves if not os.path.basename(each).startswith("last"))
    return all(os.path.getmtime(each) <= os.path.getmtime(path) for each in others)


def _less_version(folder: str) -> str:
    return re.sub(r"/version_\d+/", "/", folder)


def _has_same_config(callback: Any, folder: str | None) -> bool:
    path = os.path.join(folder or "", callback.config_filename)
    if not is_local(path) or _is_missing(path):
        return False
    with open(path) as file:
        return bool(file.read() == callback.parser.dump(callback.config, skip_none=False))


def trusting(load: Any) -> dict[str, bool]:
    """The argument that lets `load` read any object, such as a script's hyperparameters."""
    return {"weights_only": False} if "weights_only" in inspect.signature(load).parameters else {}


def load_weights(trainer: Any, source: str) -> None:
    """Start a branch from a checkpoint or an export. An error ends the run, which has no other start."""
    connector, path = trainer._checkpoint_connector, _weights_in(source)
    by_a_stage = re.search(r"step=\d+.*\.ckpt$", path)
    fitting = trainer.state.fn
    trainer.state.fn = type(fitting).VALIDATING  # or sharded strategies load the optimizer too
    try:
        load = trainer.strategy.load_checkpoint
        loaded = load(path, **(trusting(load) if by_a_stage else {}))
        is_plain = "state_dict" not in loaded and "pytorch-lightning_version" not in loaded
        if is_plain:
            trainer.lightning_module.load_state_dict(loaded, strict=trainer.lightning_module.strict_loading)
        else:
            connector._loaded_checkpoint = loaded
            connector.restore_model()
    finally:
        connector._loaded_checkpoint, trainer.state.fn = {}, fitting


def _weights_in(source: str) -> str:
    if not os.path.isdir(source) or {"meta.pt", "latest"} & set(os.listdir(source)):
        return source
    files = [file for name in _WEIGHT_FILES for file in glob.glob(os.path.join(glob.escape(source), name))]
    if len(files) != 1:
        raise ValueError(
            f"cannot start from {source}: it must hold one file of {', '.join(_WEIGHT_FILES)}, "
            f"and holds {len(files)}"
        )
    return files[0]


def keep_folders(callbacks: list[Any], checkpoint: dict[str, Any]) -> None:
    """ModelCheckpoint forgets its best saves if its folder changes, as it does with each `version_N`."""
    for callback in callbacks:
        earlier = checkpoint.get("callbacks", {}).get(callback.state_key, {}).get("dirpath")
        callback.dirpath = earlier or callback.dirpath


def match_disk(callback: Any) -> None:
    """Bring a restored ModelCheckpoint up to date with what it did after that state was saved."""
    if not is_local(callback.dirpath):
        return
    last = os.path.join(callback.dirpath, callback.CHECKPOINT_NAME_LAST + callback.FILE_EXTENSION)
    if callback.save_last and not callback.last_model_path and os.path.lexists(last):
        callback.last_model_path = last  # or it goes on in `last-v1.ckpt`
    deleted = [path for path in callback.best_k_models if _is_missing(path)]
    if deleted:
        best = callback.best_k_models
        for path in deleted:
            del best[path]
        ranked = sorted(best, key=lambda path: float(best[path]), reverse=callback.mode == "max")
        callback.best_model_path, callback.kth_best_model_path = (ranked[0], ranked[-1]) if best else ("", "")
        callback.best_model_score = best.get(callback.best_model_path)


def _is_missing(path: str) -> bool:
    """`os.path.exists` would take an I/O error for that."""
    try:
        os.stat(path)
    except FileNotFoundError:
        return True
    return False
