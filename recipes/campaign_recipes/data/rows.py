"""JSONL rows in random order, with only their offsets in memory."""

import functools
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from campaign.base.errors import BadInput
from campaign.train.ranks import Ranks
from campaign_recipes.data.files import DataFile, Row

T = TypeVar("T")

_BLOCK = 1 << 22


class Rows(Generic[T]):
    """Every row is checked before training starts, a share on each rank.

    `interpret` turns a row into what the recipe needs, and raises ValueError to refuse it.
    """

    def __init__(self, files: Sequence[DataFile], interpret: Callable[[Row], T], ranks: Ranks) -> None:
        self._files, self._interpret = files, interpret
        self._order = functools.lru_cache(maxsize=2)(_order)
        blocks = [(number, at) for number, file in enumerate(files) for at in range(0, file.size, _BLOCK)]
        mine = blocks[len(blocks) * ranks.rank // ranks.size : len(blocks) * (ranks.rank + 1) // ranks.size]
        shares = ranks.gather(ranks.each(lambda: [self._scan(*block) for block in mine]))
        self._index = ranks.first(lambda: np.concatenate([part for share in shares for part in share]))
        if not len(self._index):
            raise BadInput(f"{(files[0].origin or files[0]).path} has no rows")

    def __len__(self) -> int:
        return len(self._index)

    def __getitem__(self, index: int) -> T:
        number, offset, length = self._index[index].tolist()
        file: DataFile = self._files[number]
        with file.open() as stream:
            stream.seek(offset)
            row = file.parse(offset, stream.read(length))
        if row is None:
            raise file.bad(offset, "the file changed while it was being read")
        return file.interpret(offset, row, self._interpret)

    def where(self, index: int) -> str:
        number, offset, _ = map(int, self._index[index])
        return self._files[number].where(offset)

    def shuffled(self, position: int, seed: int) -> int:
        """The row at this position of an endless sequence of epochs, each in an order of its own."""
        epoch, place = divmod(position, len(self))
        return int(self._order(len(self), seed, epoch)[place])

    def _scan(self, number: int, begin: int) -> NDArray[np.int64]:
        file, found = self._files[number], []
        for offset, line in file.lines(begin, begin + _BLOCK):
            if (row := file.parse(offset, line)) is not None:
                file.interpret(offset, row, self._interpret)
                found.append((number, offset, len(line)))
        return np.array(found, dtype=np.int64).reshape(-1, 3)


def _order(count: int, seed: int, epoch: int) -> NDArray[np.int64]:
    # RandomState's stream is frozen across NumPy releases, so an upgrade does not reshuffle a running stage.
    return np.random.RandomState([*divmod(seed, 2**32), epoch]).permutation(count)
