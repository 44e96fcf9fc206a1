"""A corpus of any size as an endless stream of full sequences.

The corpus is cut into blocks of bytes. Each row of the global batch is a lane that reads block after block,
and the lanes start evenly spread. So nothing is indexed or skipped through, a batch mixes the whole corpus,
and the position is two numbers a lane, however many ranks share the lanes. When shuffled, the lanes take
turns at a random order of the blocks, and a block's documents are shuffled too.
"""

import bisect
import functools
import itertools
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from campaign.base.errors import BadInput
from campaign_recipes.data.ahead import ReadAhead
from campaign_recipes.data.encoding import Encoder
from campaign_recipes.data.examples import document
from campaign_recipes.data.files import BadRow, DataFile
from campaign_recipes.data.order import permuted
from campaign_recipes.data.tokens import map_tokens

Tokens = NDArray[np.int64]

_LARGEST_BLOCK = 1 << 16
_SMALLEST_BLOCK = 64
_LONGEST_DOCUMENT = 1 << 15  # tokens; in a shuffled file of tokens, a longer one may be cut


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
        return self.read(block, None)

    def read(self, block: int, shuffler: np.random.RandomState | None) -> Tokens:
        file, begin = self._locate(block)
        end = begin + self.block_size
        if file.kind == "text":
            return np.asarray(self._text(file, begin, end), dtype=np.int64)
        read = self._rows if file.kind == "jsonl" else self._ids
        return np.asarray(read(file, begin, end, shuffler), dtype=np.int64)

    def bytes_in(self, block: int) -> int:
        file, begin = self._locate(block)
        return min(self.block_size, file.size - begin)

    def _locate(self, block: int) -> tuple[DataFile, int]:
        number = bisect.bisect_right(self._firsts, block) - 1
        return self._files[number], (block - self._firsts[number]) * self.block_size

    def _rows(
        self, file: DataFile, begin: int, end: int, shuffler: np.random.RandomState | None
    ) -> list[int]:
        def text_of(offset: int, line: bytes) -> str:
            row = file.parse(offset, line)
            return "" if row is None else file.interpret(offset, row, read)

        read = functools.partial(document, key=self._form.text_field)
        texts = [self._tolerating(text_of, *line) for line in file.lines(begin, end)]
        if shuffler:
            texts = [texts[at] for at in shuffler.permutation(len(texts))]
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

    def _ids(self, file: DataFile, begin: int, end: int, shuffler: np.random.RandomState | None) -> Tokens:
        stored = map_tokens(file.path, self._form.vocabulary, self._form.token_dtype)
        first, last, closer = begin // stored.itemsize, end // stored.itemsize, self._form.encoder.end_token
        if shuffler:
            first, last = (_document_start(stored, at, closer) for at in (first, last))
        ids = np.array(stored[first:last], dtype=np.int64)
        if len(wrong := np.flatnonzero((ids < 0) | (ids >= self._form.vocabulary))):
            raise BadInput(
                f"{file.path}: token {first + wrong[0]} is {ids[wrong[0]]}, outside the "
                f"vocabulary of {self._form.vocabulary}; check tokenizer and token_dtype ({stored.dtype})"
            )
        if not shuffler:
            return ids
        documents = np.split(ids, np.flatnonzero(ids == closer) + 1)
        whole = [documents[at] for at in shuffler.permutation(len(documents) - 1)]
        return np.concatenate([*whole, documents[-1]])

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


def _document_start(stored: NDArray[Any], at: int, closer: int) -> int:
    """The first start of a document from `at` on, or `at` if none is near."""
    if at == 0:
        return 0
    ahead = stored[at - 1 : at - 1 + _LONGEST_DOCUMENT]
    ends = np.flatnonzero(ahead == closer)
    return at + int(ends[0]) if len(ends) else at


class Lanes:
    """`mine` are the lanes that this rank reads, and `combine` sums a list over the data-parallel ranks."""

    def __init__(
        self,
        corpus: Corpus,
        count: int,
        mine: range,
        seed: int,
        combine: Callable[[list[int]], list[int]],
        *,
        shuffle: bool = False,
    ) -> None:
        self._corpus, self._count, self._mine, self._combine = corpus, count, mine, combine
        self._seed, self._shuffle, self._stride = seed, shuffle, count if shuffle else 1
        self._open: dict[int, Tokens] = {}
        self._ahead: dict[int, ReadAhead[int, Tokens]] = {}
        self._positions: list[int] | None = None  # of all ranks' lanes, once they are known
        self._spread(0 if shuffle else random.Random(seed).randrange(len(corpus)))

    def take(self, length: int, lanes: Sequence[int] | None = None) -> list[list[int]]:
        """A sequence from each of `lanes`, by default all of mine."""
        self._positions = None
        return [self._read(lane, length) for lane in (self._mine if lanes is None else lanes)]

    def hand_over(self, mine: range) -> None:
        """Go on with other lanes, from where their readers stopped. All ranks have to call this together."""
        state = self.state_dict()
        self._blocks, self._used, self._mine = state["blocks"], state["used"], mine
        self._open, self._ahead = {}, {}

    def state_dict(self) -> dict[str, Any]:
        """Every lane's position. All ranks have to call this together.

        Only the first call after `take` is a collective, so a step can end although a rank is lost.
        """
        if self._positions is None:
            flat = [0] * (2 * self._count)
            for lane in self._mine:
                flat[2 * lane : 2 * lane + 2] = self._blocks[lane], self._used[lane]
            self._positions = self._combine(flat)
        return {
            "blocks": self._positions[::2],
            "used": self._positions[1::2],
            "block_size": self._corpus.block_size,
            "size": self._corpus.size,
            "shuffled": self._shuffle,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._corpus.cut(state["block_size"])
        self._spread(state["blocks"][0] + 1)
        is_alike = (len(state["blocks"]), state.get("shuffled", False)) == (self._count, self._shuffle)
        if is_alike:
            self._blocks, self._used = list(state["blocks"]), list(state["used"])
        if self._mine[:1] == range(1) and not (is_alike and state["size"] == self._corpus.size):
            print(
                "the data or batch_size has changed, or shuffle, so some text may be repeated or left out",
                flush=True,
            )

    def _spread(self, start: int) -> None:
        span = self._count if self._shuffle else len(self._corpus)
        self._blocks = [start + lane * span // self._count for lane in range(self._count)]
        self._used = [0] * self._count
        self._positions = None
        self._open, self._ahead = {}, {}

    def _block(self, position: int) -> Tokens:
        """The block at this position of an endless sequence of epochs."""
        epoch, place = divmod(position, len(self._corpus))
        if not self._shuffle:
            return self._corpus[place]
        # RandomState's stream is frozen across NumPy releases.
        shuffler = np.random.RandomState([*divmod(self._seed, 2**32), *divmod(position, 2**32)])
        return self._corpus.read(permuted(place, len(self._corpus), f"{self._seed} {epoch}"), shuffler)

    def _read(self, lane: int, length: int) -> list[int]:
        tokens: list[int] = []
        empty_blocks = 0
        while True:
            if lane not in self._open:
                ahead, position = self._ahead.setdefault(lane, ReadAhead(self._block)), self._blocks[lane]
                self._open[lane] = ahead.get(position, then=position + self._stride)
            piece = self._open[lane][self._used[lane] : self._used[lane] + length - len(tokens)]
            tokens += piece.tolist()
            self._used[lane] += len(piece)
            if len(tokens) == length:
                return tokens
            empty_blocks = 0 if len(piece) else empty_blocks + 1
            # A shuffled lane sees only some blocks of each epoch, so it may miss the few that hold text.
            if empty_blocks > len(self._corpus) * (40 if self._shuffle else 1):
                raise BadInput("the data holds no text")
            del self._open[lane]
            self._blocks[lane], self._used[lane] = self._blocks[lane] + self._stride, 0
