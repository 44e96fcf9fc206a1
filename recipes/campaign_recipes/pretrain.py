"""Next-token training on a stream of packed text or tokens."""

from typing import Any

from campaign_recipes.catalog import Pretrain
from campaign_recipes.context import started
from campaign_recipes.data.encoding import Sample
from campaign_recipes.data.packed import Corpus, Format, Lanes
from campaign_recipes.loop import Metrics, imitate, new_learner, train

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
        lanes = Lanes(corpus, count, layout.share(count), arguments.seed, layout.total)
        learner = new_learner(context, arguments, lr=3e-4, small_lr=3e-3)

        def advance(step: int) -> Metrics:
            return imitate(
                learner, [Sample(tokens, [True] * len(tokens)) for tokens in lanes.take(length + 1)]
            )

        train(context, arguments, learner, lanes, advance)
