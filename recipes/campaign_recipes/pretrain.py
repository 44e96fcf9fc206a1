"""Next-token training on a stream of packed text or tokens."""

import functools
import math
from collections.abc import Iterator
from typing import Any

from campaign_recipes.catalog import VALIDATION, Pretrain
from campaign_recipes.context import Context, data_inputs, input_path, started
from campaign_recipes.data.encoding import TokenSequence
from campaign_recipes.data.mixture import MixedLanes
from campaign_recipes.data.packed import Corpus, Format, Lanes
from campaign_recipes.loop import TrainingTask, new_learner, supervised_update, train
from campaign_recipes.validation import loss_on

_SMALL_SEQ_LEN = 32
_VALIDATION_BATCHES = 16
_COUNTED_BLOCKS = 256


def run(**given: Any) -> None:
    arguments = Pretrain(**given)
    with started(arguments, arguments.config, arguments.tokenizer) as context:
        text = _Text(context, arguments)
        learner = new_learner(context, arguments, text.steps(), lr=3e-4, small_lr=3e-3)
        task = TrainingTask(
            text.lanes,
            text.draw,
            lambda _, batch: supervised_update(learner, batch),
            validate=(lambda: loss_on(learner.policy, text.validation())) if text.held_out else None,
            fixed_batch=text.first_batch() if arguments.probe_loss else None,
        )
        train(context, arguments, learner, task)


class _Text:
    """The stage's corpora, as sequences of one length."""

    def __init__(self, context: Context, arguments: Pretrain) -> None:
        self._context, self._arguments, self._layout = context, arguments, context.layout
        usual = min(context.seq_len, _SMALL_SEQ_LEN) if context.small else context.seq_len
        self._length = (arguments.seq_len or usual) + 1  # the last token is only predicted
        self._share = functools.partial(context.layout.share, arguments.batch_size)
        self._reading_as = context.layout.data_rank
        parts = self._corpora = {name: self._corpus(name) for name in data_inputs()}
        self.held_out = self._corpus(VALIDATION) if input_path(VALIDATION) else None
        self._held_out_sequences = (
            max(1, self._count_tokens(self.held_out) // self._length) if self.held_out else 0
        )
        self._weights = [arguments.weights.get(name, 1.0) for name in parts]
        if len(parts) > 1:
            self._weights = self._weights if arguments.mixture else list(self._tokens)
            shares = (
                f"{name} {each / sum(self._weights):.1%}"
                for name, each in zip(parts, self._weights, strict=True)
            )
            context.say(f"each batch has {', '.join(shares)}")
        self.lanes = self._new_lanes()

    def steps(self) -> int:
        arguments = self._arguments
        if arguments.epochs:
            self._context.say(f"an epoch has about {sum(self._tokens):,} tokens")
        return arguments.steps_for(sum(self._tokens) / self._length if arguments.epochs else 0)

    def draw(self) -> list[TokenSequence]:
        if self._reading_as != self._layout.data_rank:  # on all ranks at once
            self._reading_as = self._layout.data_rank
            self.lanes.hand_over()
        return _sequences(self.lanes.take(self._length))

    def first_batch(self) -> list[TokenSequence]:
        return _sequences(self._new_lanes().take(self._length))

    def validation(self) -> Iterator[list[TokenSequence]]:
        """The same sequences each time, from evenly spread places, and no more than the input holds."""
        assert self.held_out
        size = self._arguments.batch_size
        count = min(self._arguments.validation_limit or _VALIDATION_BATCHES * size, self._held_out_sequences)
        lanes = Lanes(self.held_out, min(size, count), self._layout.share(min(size, count)), 0, list)
        for start in range(0, count, size):
            mine = [lane for lane in self._layout.share(min(size, count)) if start + lane < count]
            yield _sequences(lanes.take(self._length, mine))

    @functools.cached_property
    def _tokens(self) -> list[int]:
        return [max(1, self._count_tokens(corpus)) for corpus in self._corpora.values()]

    def _count_tokens(self, corpus: Corpus) -> int:
        """From evenly spread blocks, since a large corpus takes days to tokenize. All ranks call it."""
        ranks, count = self._context.ranks, min(len(corpus), _COUNTED_BLOCKS)
        blocks = [(2 * at + 1) * len(corpus) // (2 * count) for at in range(ranks.rank, count, ranks.size)]
        own = ranks.each(lambda: [sum(len(corpus[at]) for at in blocks), sum(map(corpus.bytes_in, blocks))])
        tokens, size = ranks.total(own)
        return math.ceil(tokens * corpus.size / size)

    def _corpus(self, name: str) -> Corpus:
        context, own = self._context, self._arguments.for_input(name)
        vocabulary = context.source.config.get_text_config().vocab_size
        form = Format(context.encoder, vocabulary, own.text_field, own.token_dtype, own.skip_bad_rows)
        return Corpus(context.data_files(name, "pretrain"), form, own.batch_size)

    def _new_lanes(self) -> MixedLanes:
        arguments, mine, total = self._arguments, self._share(), self._layout.total
        parts = {
            name: Lanes(corpus, arguments.batch_size, mine, arguments.seed, total, shuffle=arguments.shuffle)
            for name, corpus in self._corpora.items()
        }
        return MixedLanes(parts, self._weights, self._share)


def _sequences(rows: list[list[int]]) -> list[TokenSequence]:
    return [TokenSequence(tokens, [True] * len(tokens)) for tokens in rows]
