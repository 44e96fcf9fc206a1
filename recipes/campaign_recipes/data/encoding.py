"""Examples as tokens, with the loss on the answer."""

import logging
from dataclasses import dataclass
from typing import Any

from campaign_recipes.data.examples import Example, Messages

log = logging.getLogger(__name__)

# For tokenizers that have no template. It is saved with the model, so later stages prompt it the same way.
PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}"
    "{{ message.role }}:\n{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '' }}{{ '\n' }}"
    "{% endfor %}{% if add_generation_prompt %}assistant:{{ '\n' }}{% endif %}"
)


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

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._end = tokenizer.eos_token_id
        # What the tokenizer puts before any text. What it appends is left out: a prompt has to stay open.
        bare, wrapped = self._ids("a"), tokenizer("a")["input_ids"]
        self._opening = wrapped[: wrapped.index(bare[0])] if bare and bare[0] in wrapped else []

    def check(self, example: Example, *, answered: bool) -> Example:
        """Raises ValueError if the chat template refuses the row. Much cheaper than encoding it."""
        if isinstance(example.prompt, list):
            messages = example.prompt + _replies(example) if answered else example.prompt
            self._render(messages, example, open_turn=not answered)
        return example

    def prompt(self, example: Example) -> list[int]:
        if isinstance(example.prompt, str):
            return self._opened(self._ids(example.prompt))
        return self._ids(self._render(example.prompt, example, open_turn=True))

    def supervised(self, example: Example) -> TokenSequence:
        """The prompt and its answer, with the loss on the answer."""
        prompt = example.prompt
        if isinstance(prompt, str):
            return self._continuation(prompt, str(example.answer))
        # A `messages` row trains on every reply in it; a `prompt` is context, whoever spoke.
        return self._chat(
            prompt + _replies(example), 0 if example.row.get("messages") else len(prompt), example
        )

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
        tokens = [*self._opened(self._ids(text)), self._end]
        return TokenSequence(tokens, [True] * len(tokens))

    def documents(self, texts: list[str], *, begins: bool = True, ends: bool = True) -> list[int]:
        opening, closing = self._opening if begins else [], [self._end] if ends else []
        encoded = (
            self._tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"] if texts else []
        )
        return [token for ids in encoded for token in (*opening, *ids, *closing)]

    def _continuation(self, prompt: str, answer: str) -> TokenSequence:
        head, whole = self._ids(prompt), self._ids(prompt + answer)
        # Joint tokens are the natural ones, unless they merge across the point where generation would start.
        tail = whole[len(head) :] if whole[: len(head)] == head else self._ids(answer)
        return TokenSequence.of(self._opened(head), tail if tail[-1:] == [self._end] else [*tail, self._end])

    def _chat(self, messages: Messages, first: int, example: Example) -> TokenSequence:
        text = self._render(messages, example, open_turn=False)
        turns = [at for at in range(first, len(messages)) if messages[at]["role"] == "assistant"]
        spans = [self._reply_span(text, messages, at, example) for at in turns]
        encoded = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        scored = [
            any(start < stop and begin < end for begin, stop in spans)
            for start, end in _gapless(encoded["offset_mapping"])
        ]
        return TokenSequence(encoded["input_ids"], scored)

    def _reply_span(self, text: str, messages: Messages, at: int, example: Example) -> tuple[int, int]:
        """Where in `text` a reply lies, with the token that ends its turn."""
        if at:
            before = self._render(messages[:at], example, open_turn=True)
            through = self._render(messages[: at + 1], example, open_turn=False).rstrip()
            if text.startswith(before) and text.startswith(through):
                return len(before), len(through)
        # Some templates render a turn differently once another follows. A marker shows where it went.
        marker = "\ue000"
        marked = [*messages[:at], messages[at] | {"content": marker}, *messages[at + 1 :]]
        head, found, tail = self._render(marked, example, open_turn=False).rpartition(marker)
        if not found or not text.endswith(tail):
            raise ValueError("the chat template does not show the assistant's reply")
        begin = next(
            (index for index, (a, b) in enumerate(zip(head, text, strict=False)) if a != b), len(head)
        )
        closers = [token for token in self._tokenizer.get_added_vocab() if tail.lstrip().startswith(token)]
        closer = max(closers, key=len, default="")
        return begin, len(text) - len(tail) + tail.index(closer) + len(closer)

    def _render(self, messages: Messages, example: Example, *, open_turn: bool) -> str:
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages, tools=example.row.get("tools"), tokenize=False, add_generation_prompt=open_turn
            )
        except Exception as error:  # a template is a program, and raises what it likes
            raise ValueError(f"the chat template refuses it: {error}") from None
        return text

    def _opened(self, ids: list[int]) -> list[int]:
        if ids[: len(self._opening)] != self._opening:
            ids = self._opening + ids
        return ids or [self._end]  # the first answer token needs something to follow

    def _ids(self, text: str) -> list[int]:
        ids: list[int] = self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        return ids


def _replies(example: Example) -> Messages:
    answer = example.answer
    return answer if isinstance(answer, list) else [{"role": "assistant", "content": answer}]


def _gapless(offsets: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Some tokenizers trim spaces from offsets, which leaves a token of spaces with no width."""
    return [(start - 1, end) if start == end else (start, end) for start, end in offsets]
