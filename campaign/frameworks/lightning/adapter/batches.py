"""Keeps one rank's place in its training data, and returns to it.

Lightning resumes in mid-epoch with a new shuffle, read from its first batch. Here the epoch is started again
with the random state that it began with, and the batches that were trained on are passed over.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterator
from typing import Any, TypedDict

import torch

from . import randomness

# Up to this many are loaded again, which also repeats the random draws of the loader's workers.
MOST_BATCHES_READ_AGAIN = 500


class DataPlace(TypedDict):
    """Stored in checkpoints."""

    batches: int  # taken in this epoch
    loader_states: list[Any] | None  # of loaders that keep their own place
    random_at_first_pass: str | None  # in epoch 0, whose pass over the data begins before the epoch does
    random_at_epoch_start: str | None
    random_now: str


class TrainingData:
    """`place` may be taken between any two batches. `return_to` makes the other methods restore one."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._at_first_pass: str | None = None
        self._at_epoch_start: str | None = None
        self._states_before_prefetch: list[Any] | None = None
        self._target: DataPlace | None = None
        self._shortcut: _PassOver | None = None

    @property
    def _loaders(self) -> list[Any]:
        combined = self._trainer.fit_loop._combined_loader
        return [] if combined is None else list(combined.flattened)

    @property
    def _fetcher(self) -> Any:
        return self._trainer.fit_loop._data_fetcher

    def _random(self) -> str:
        return randomness.capture(self._trainer.strategy.root_device, self._loaders)

    def _set_random(self, state: str | None) -> None:
        if state:
            randomness.restore(state, self._trainer.strategy.root_device, self._loaders)

    def _loader_states(self) -> list[Any] | None:
        loaders = self._loaders
        if all(map(_keeps_its_place, loaders)):
            return copy.deepcopy([each.state_dict() for each in loaders])
        return None

    def place(self, epoch_has_ended: bool) -> DataPlace:
        prefetched = len(getattr(self._fetcher, "batches", ()))
        in_first_epoch = self._trainer.current_epoch == 0 and not epoch_has_ended
        return {
            "batches": 0 if epoch_has_ended else self._fetcher.fetched - prefetched,
            "loader_states": self._states_before_prefetch if prefetched else self._loader_states(),
            "random_at_first_pass": self._at_first_pass if in_first_epoch else None,
            "random_at_epoch_start": None if epoch_has_ended else self._at_epoch_start,
            "random_now": self._random(),
        }

    def return_to(self, place: DataPlace) -> None:
        self._target = place

    def before_pass(self) -> None:
        """An iterator is about to be made, which draws the workers' seeds and may draw the shuffle."""
        target = self._target
        if target:
            self._set_random(target["random_at_first_pass"])
            if target["batches"] > MOST_BATCHES_READ_AGAIN and not target["loader_states"]:
                self._take_shortcut(target["batches"] - 1)
        if self._trainer.current_epoch == 0:
            self._at_first_pass = self._random()

    def _take_shortcut(self, batches: int) -> None:
        loader, *others = self._loaders
        is_plain = isinstance(loader, torch.utils.data.DataLoader) and not others
        if is_plain and not isinstance(loader.dataset, torch.utils.data.IterableDataset):
            if isinstance(loader.batch_sampler, _PassOver) or loader.batch_sampler is None:
                return
            self._shortcut = vars(loader)["batch_sampler"] = _PassOver(loader.batch_sampler, batches)
            if loader._iterator is not None:  # persistent workers
                loader._iterator._index_sampler = self._shortcut

    def before_epoch(self) -> None:
        target = self._target
        if target and not target["batches"]:
            self._target = None
            if self._load_states(target):  # use up the pass that has ended, with no batch read ahead
                iter(self._fetcher.combined_loader)
            self._set_random(target["random_now"])
        elif target:
            if target["random_at_first_pass"] not in (None, self._at_first_pass):
                self._fetcher.teardown()  # the pass began before the checkpoint was read
                iter(self._fetcher)
            self._set_random(target["random_at_epoch_start"])
        self._at_epoch_start = self._random()

    def _load_states(self, place: DataPlace) -> bool:
        if not place["loader_states"]:
            return False
        for loader, state in zip(self._loaders, place["loader_states"]):
            loader.load_state_dict(state)
        return True

    def seek(self) -> None:
        """Pass over the batches that were trained on. It runs the script's data code, which may raise."""
        target, fetcher = self._target, self._fetcher
        if target is None:
            return
        if self._load_states(target):
            try:
                iter(fetcher)
            except StopIteration as error:  # which Lightning would take for the end of training
                raise RuntimeError("the training data ends before the checkpoint's place in it") from error
        else:
            unread = self._shortcut.batches if self._shortcut else 0
            fetcher.fetched = len(getattr(fetcher, "batches", ())) + unread
            source = getattr(fetcher, "iterator_wrapper", fetcher)  # for `training_step(dataloader_iter)`
            for _ in range(target["batches"] - unread):
                next(source, None)
        fetcher.fetched = target["batches"] + len(getattr(fetcher, "batches", ()))
        if self._shortcut:
            self._shortcut.batches = 0  # persistent workers keep it
            vars(self._loaders[0])["batch_sampler"] = self._shortcut.batch_sampler
        self._set_random(target["random_now"])
        self._target = self._shortcut = None

    def before_batch(self) -> None:
        """Lightning reads one batch ahead in data of no length, so the loaders' own state is ahead too."""
        if getattr(self._fetcher, "batches", None):
            self._states_before_prefetch = self._loader_states()


def _keeps_its_place(loader: Any) -> bool:
    """Not over a stream that has no state: torchdata reads that again, and then counts its batches twice."""
    dataset = getattr(loader, "dataset", None)
    is_plain_stream = isinstance(dataset, torch.utils.data.IterableDataset) and not hasattr(
        dataset, "state_dict"
    )
    if is_plain_stream and hasattr(loader, "next_iter_state"):
        return False
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")


class _PassOver:
    """A batch sampler less its first batches, whose samples are then never loaded."""

    def __init__(self, batch_sampler: Any, batches: int) -> None:
        self.batch_sampler, self.batches = batch_sampler, batches

    def __iter__(self) -> Iterator[Any]:
        yield from itertools.islice(self.batch_sampler, self.batches, None)

    def __len__(self) -> int:
        return len(self.batch_sampler)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("batch_sampler"), name)
