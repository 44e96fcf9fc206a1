"""Examples as tokens, with the loss on the answer."""

import itertools
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from campaign_recipes.data.examples import Example
from campaign_recipes.data.messages import Messages, is_learned
from campaign_recipes.data.template import ChatTemplate

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TokenSequence:
    """One sequence to train on or to score."""

    tokens: list[int]
    scored: list[bool]  # for each token, whether predicting it counts

    @classmethod
    def of(cls, prompt: list[int], answer: list[int]) -> "TokenSequence":
        return cls(prompt + answer, [False] * len(prompt) + [True] * len(answer))

    @property
    def targets(self) -> int:
        return sum(self.scored[1:])

    def cut(self, length: int) -> "TokenSequence":
        """At most `length` tokens. The end goes first; the start too, if no answer would be left."""
        first = self.scored.index(True) if True in self.scored else 0
        begin = 0 if first < length else min(first - length // 2, len(self.tokens) - length)
        return TokenSequence(self.tokens[begin : begin + length], self.scored[begin : begin + length])


class Encoder:
    """Tokenizes prompts, chats and documents, and decides which tokens count in the loss."""

    def __init__(self, tokenizer: Any, on_drop: Callable[[str], None] | None = None) -> None:
        """A row that the chat template shows only in part is refused, or else reported to `on_drop`."""
        self._tokenizer, self.template, self._on_drop = tokenizer, ChatTemplate(tokenizer), on_drop
        self.end_token = tokenizer.eos_token_id
        # What the tokenizer puts before any text. What it appends is left out: a prompt has to stay open.
        bare, wrapped = self._ids("a"), tokenizer("a")["input_ids"]
        self._opening = wrapped[: wrapped.index(bare[0])] if bare and bare[0] in wrapped else []

    def check(self, example: Example, *, answered: bool) -> Example:
        """Raises ValueError if the chat template refuses the row or drops from it. Cheaper than encoding."""
        if isinstance(example.prompt, str):
            return example
        messages, learned = _whole_chat(example) if answered else (example.prompt, [])
        self.template.render(messages, example, open_turn=not answered)
        if dropped := self.template.dropped(messages, learned, example):
            if self._on_drop is None:
                raise ValueError(
                    f"the chat template drops {dropped}; set a chat_template that shows it, or allow_dropped"
                )
            self._on_drop(dropped)
        return example

    def with_written_calls(self, example: Example) -> Example:
        """Gives a reward the calls to compare with. Their message's own text is usually empty."""
        if not isinstance(example.answer, list) or "tool_calls" not in example.answer[-1]:
            return example
        messages, _ = _whole_chat(example)
        try:
            tokens, mask = self.template.encode(messages, [len(messages) - 1], example)
        except ValueError as error:
            log.debug("Only a reward that takes no answer can score this row: %s", error)
            return example
        return replace(example, written_calls=self.text([*itertools.compress(tokens, mask)]).strip() or None)

    def text(self, tokens: list[int]) -> str:
        """As a reward gets it, both for a sampled answer and for the one that it is compared with."""
        return str(
            self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        )

    def prompt(self, example: Example) -> list[int]:
        if isinstance(example.prompt, str):
            return self._opened(self._ids(example.prompt))
        return self._ids(self.template.render(example.prompt, example, open_turn=True))

    def supervised(self, example: Example) -> TokenSequence:
        """The prompt and its answer, with the loss on the answer."""
        prompt = example.prompt
        if isinstance(prompt, str):
            return self._continuation(prompt, str(example.answer))
        return TokenSequence(*self.template.encode(*_whole_chat(example), example))

    def turn_end(self) -> int | None:
        """The special token with which the chat template closes a reply, if it has one."""
        example = Example([{"role": "user", "content": "a"}], "b", {})
        try:
            sample = self.supervised(example)
        except (ValueError, NotImplementedError, KeyError) as error:
            log.debug("This model cannot chat, and may never be asked to: %r", error)
            return None
        last = [token for token, scored in zip(sample.tokens, sample.scored, strict=True) if scored][-1:]
        return last[0] if last and last[0] in self._tokenizer.added_tokens_decoder else None

    def document(self, text: str) -> TokenSequence:
        tokens = [*self._opened(self._ids(text)), self.end_token]
        return TokenSequence(tokens, [True] * len(tokens))

    def documents(self, texts: list[str], *, begins: bool = True, ends: bool = True) -> list[int]:
        opening, closing = self._opening if begins else [], [self.end_token] if ends else []
        encoded = (
            self._tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"] if texts else []
        )
        return [token for ids in encoded for token in (*opening, *ids, *closing)]

    def _continuation(self, prompt: str, answer: str) -> TokenSequence:
        head, whole = self._ids(prompt), self._ids(prompt + answer)
        # Joint tokens are the natural ones, unless they merge across the point where generation would start.
        tail = whole[len(head) :] if whole[: len(head)] == head else self._ids(answer)
        return TokenSequence.of(
            self._opened(head), tail if tail[-1:] == [self.end_token] else [*tail, self.end_token]
        )

    def _opened(self, ids: list[int]) -> list[int]:
        if ids[: len(self._opening)] != self._opening:
            ids = self._opening + ids
        return ids or [self.end_token]  # the first answer token needs something to follow

    def _ids(self, text: str) -> list[int]:
        ids: list[int] = self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        return ids


def _whole_chat(example: Example) -> tuple[Messages, list[int]]:
    """The messages with the answer, and which are learned. A `prompt` is context, whoever spoke."""
    assert isinstance(example.prompt, list)
    answer = example.answer
    messages = example.prompt + (
        answer if isinstance(answer, list) else [{"role": "assistant", "content": answer}]
    )
    first = 0 if example.every_reply else len(example.prompt)
    return messages, [at for at in range(first, len(messages)) if is_learned(messages[at])]
