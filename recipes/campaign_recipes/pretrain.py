"""Next-token training on a stream of packed text or tokens."""

import functools
from typing import Any

from campaign_recipes.catalog import Pretrain
from campaign_recipes.context import started
from campaign_recipes.data.encoding import TokenSequence
from campaign_recipes.data.packed import Corpus, Format, Lanes
from campaign_recipes.loop import new_learner, supervised_update, train

_SMALL_SEQ_LEN = 32


def run(**given: Any) -> None:
    arguments = Pretrain(**given)
    with started(arguments, arguments.config, arguments.tokenizer) as context:
        layout, count = context.layout, arguments.batch_size
        length = arguments.seq_len or min(
            context.seq_len, _SMALL_SEQ_LEN if context.small else context.seq_len
        )
        vocabulary = context.source.config.get_text_config().vocab_size
        form = Format(
            context.encoder, vocabulary, arguments.text_field, arguments.token_dtype, arguments.skip_bad_rows
        )
        corpus = Corpus(context.data_files("pretrain", ("jsonl", "text", "npy", "bin")), form, count)
        learner = new_learner(context, arguments, lr=3e-4, small_lr=3e-3)
        new_lanes = functools.partial(Lanes, corpus, count, layout.share(count), arguments.seed, layout.total)
        lanes, reading_as = new_lanes(), layout.data_rank

        def sequences(source: Lanes) -> list[TokenSequence]:
            return [TokenSequence(tokens, [True] * len(tokens)) for tokens in source.take(length + 1)]

        def draw() -> list[TokenSequence]:
            nonlocal reading_as
            if reading_as != layout.data_rank:  # on all ranks at once
                reading_as = layout.data_rank
                lanes.hand_over(layout.share(count))
            return sequences(lanes)

        fixed = sequences(new_lanes()) if arguments.probe_loss else None
        train(
            context,
            arguments,
            learner,
            lanes,
            draw,
            lambda _, batch: supervised_update(learner, batch),
            fixed,
        )
