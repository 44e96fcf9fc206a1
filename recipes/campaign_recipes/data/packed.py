"""A corpus of any size as an endless stream of full sequences.

The corpus is cut into blocks of bytes. Each row of the global batch is a lane that reads block after block,
and the lanes start evenly spread. So nothing is indexed or skipped through, a batch mixes the whole corpus,
and the position is two numbers a lane, however many ranks share the lanes.
"""

import bisect
import itertools
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from campaign.base.errors import BadInput
from campaign_recipes.data.encoding import Encoder
from campaign_recipes.data.examples import describe_keys
from campaign_recipes.data.files import BadRow, DataFile

Tokens = NDArray[np.int64]

_LARGEST_BLOCK = 1 << 16
_SMALLEST_BLOCK = 64


@dataclass(frozen=True)
class Format:
    """How a corpus's files become tokens."""

    encoder: Encoder
    vocabulary: int
    text_field: str = "text"
    token_dtype: str | None = None
    skip_bad_rows: bool = False


class Corpus:
    """The tokens of each block. A document belongs to the block in which it starts."""

    def __init__(self, files: Sequence[DataFile], form: Format, lanes: int) -> None:
        self._files, self._form = files, form
        self.size = sum(file.size for file in files)
        self.cut(min(_LARGEST_BLOCK, max(_SMALLEST_BLOCK, self.size // (8 * lanes) // 8 * 8)))
        self._skipped = 0

    def cut(self, block_size: int) -> None:
        self.block_size = block_size
        self._firsts = [0, *itertools.accumulate(-(-file.size // block_size) for file in self._files)]

    def __len__(self) -> int:
        return self._firsts[-1]

    def __getitem__(self, block: int) -> Tokens:
        number = bisect.bisect_right(self._firsts, block) - 1
        file, begin = self._files[number], (block - self._firsts[number]) * self.block_size
        read = {"jsonl": self._rows, "text": self._text}.get(file.kind, self._ids)
        return np.asarray(read(file, begin, begin + self.block_size), dtype=np.int64)

    def _rows(self, file: DataFile, begin: int, end: int) -> list[int]:
        def text_of(offset: int, line: bytes) -> str:
            row, field = file.parse(offset, line), self._form.text_field
            if row is not None and not isinstance(row.get(field), str):
                raise file.bad(
                    offset, f"it needs text in `{field}` (see text_field), and has {describe_keys(row)}"
                )
            return row[field] if row else ""

        texts = [self._tolerating(text_of, *line) for line in file.lines(begin, end)]
        return self._form.encoder.documents([text for text in texts if text])

    def _text(self, file: DataFile, begin: int, end: int) -> list[int]:
        """A text file is one document."""
        lines = list(file.lines(begin, end))
        if not lines:
            return []
        text = "".join(self._tolerating(file.decode, *line) for line in lines)
        return self._form.encoder.documents(
            [text.replace("\r\n", "\n").replace("\r", "\n")],
            begins=lines[0][0] == file.start,
            ends=lines[-1][0] + len(lines[-1][1]) == file.size,
        )

    def _ids(self, file: DataFile, begin: int, end: int) -> Tokens:
        stored = self._map(file)
        ids = np.array(stored[begin // stored.itemsize : end // stored.itemsize], dtype=np.int64)
        if len(wrong := np.flatnonzero((ids < 0) | (ids >= self._form.vocabulary))):
            raise BadInput(
                f"{file.path}: token {begin // stored.itemsize + wrong[0]} is {ids[wrong[0]]}, outside the "
                f"vocabulary of {self._form.vocabulary}; check tokenizer and token_dtype ({stored.dtype})"
            )
        return ids

    def _map(self, file: DataFile) -> NDArray[Any]:
        dtype = self._form.token_dtype or ("uint16" if self._form.vocabulary <= 2**16 else "uint32")
        try:
            stored: NDArray[Any] = (
                np.load(file.path, mmap_mode="r")
                if file.kind == "npy"
                else np.memmap(file.path, dtype, mode="r")
            )
        except ValueError as error:
            raise BadInput(f"{file.path} is not a file of tokens: {error}") from None
        if stored.dtype.kind not in "iu":
            raise BadInput(f"{file.path} holds {stored.dtype}, not integer tokens")
        head = stored.reshape(-1)[:256]
        if file.kind == "bin" and not self._form.token_dtype and len(head) == 256 and not head[1::2].any():
            raise BadInput(
                f"{file.path}: every second {dtype} token is 0; set token_dtype to the file's own type"
            )
        return stored.reshape(-1)

    def _tolerating(self, read: Callable[[int, bytes], str], offset: int, line: bytes) -> str:
        try:
            return read(offset, line)
        except BadRow as error:
            if not self._form.skip_bad_rows:
                raise
            self._skipped += 1
            if self._skipped.bit_count() == 1:
                print(f"skipping bad row {self._skipped} of this rank: {error}", flush=True)
            return ""


class Lanes:
    """`mine` are the lanes that this rank reads, and `combine` sums a list over the data-parallel ranks."""

    def __init__(
        self, corpus: Corpus, count: int, mine: range, seed: int, combine: Callable[[list[int]], list[int]]
    ) -> None:
        self._corpus, self._count, self._mine, self._combine = corpus, count, mine, combine
        self._open: dict[int, Tokens] = {}
        self._spread(random.Random(seed).randrange(len(corpus)))

    def take(self, length: int) -> list[list[int]]:
        return [self._read(lane, length) for lane in self._mine]

    def hand_over(self, mine: range) -> None:
        """Go on with other lanes, from where their readers stopped. All ranks have to call this together."""
        state = self.state_dict()
        self._blocks, self._used, self._mine, self._open = state["blocks"], state["used"], mine, {}

    def state_dict(self) -> dict[str, Any]:
        """Every lane's position. All ranks have to call this together."""
        flat = [0] * (2 * self._count)
        for lane in self._mine:
            flat[2 * lane : 2 * lane + 2] = self._blocks[lane], self._used[lane]
        flat = self._combine(flat)
        return {
            "blocks": flat[::2],
            "used": flat[1::2],
            "block_size": self._corpus.block_size,
            "size": self._corpus.size,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._corpus.cut(state["block_size"])
        self._spread(state["blocks"][0] + 1)
        if len(state["blocks"]) == self._count:
            self._blocks, self._used = list(state["blocks"]), list(state["used"])
        if self._mine[:1] == range(1) and (len(state["blocks"]), state["size"]) != (
            self._count,
            self._corpus.size,
        ):
            print("the data or batch_size has changed, so some text may be repeated or left out", flush=True)

    def _spread(self, start: int) -> None:
        self._blocks = [start + lane * len(self._corpus) // self._count for lane in range(self._count)]
        self._used = [0] * self._count
        self._open = {}

    def _read(self, lane: int, length: int) -> list[int]:
        tokens: list[int] = []
        barren = 0
        while True:
            if lane not in self._open:
                self._open[lane] = self._corpus[self._blocks[lane] % len(self._corpus)]
            piece = self._open[lane][self._used[lane] : self._used[lane] + length - len(tokens)]
            tokens += piece.tolist()
            self._used[lane] += len(piece)
            if len(tokens) == length:
                return tokens
            barren = 0 if len(piece) else barren + 1
            if barren > len(self._corpus):
                raise BadInput("the data holds no text")
            del self._open[lane]
            self._blocks[lane], self._used[lane] = self._blocks[lane] + 1, 0
