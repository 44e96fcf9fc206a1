"""Supervised fine-tuning, with the loss on the answer."""

import functools
from typing import Any

from campaign_recipes.catalog import FineTune
from campaign_recipes.context import started
from campaign_recipes.data import examples
from campaign_recipes.data.encoding import TokenSequence
from campaign_recipes.data.examples import Example
from campaign_recipes.data.files import Row
from campaign_recipes.data.mixture import RowBatches
from campaign_recipes.loop import TrainingTask, new_learner, supervised_update, train
from campaign_recipes.validation import held_out, loss_on


def run(**given: Any) -> None:
    arguments = FineTune(**given)
    with started(arguments) as context:
        size, share = arguments.batch_size, context.layout.share

        @functools.cache
        def warn_of_endless_replies() -> None:
            if context.encoder.turn_end() is None:
                context.say(
                    "warning: the chat template ends a reply with no special token, so the model is not "
                    "taught to stop; set a chat_template that does, such as one of TRL's for training"
                )

        def interpret(row: Row) -> Example:
            example = examples.with_answer(row)
            if not isinstance(example.prompt, str):
                warn_of_endless_replies()
            return context.encoder.check(example, answered=True)

        def sequences(places: range, mine: range) -> list[TokenSequence]:
            chosen = (mixture[places[at]] for at in mine)
            return [context.supervised(rows, index, rows[index]) for rows, index in chosen]

        mixture, steps = context.training_rows("sft", interpret)
        validation = held_out(context, arguments, interpret, context.supervised)
        learner = new_learner(context, arguments, steps, lr=2e-5, small_lr=2e-3, lora=arguments.lora)
        batches = RowBatches(size, lambda: share(size), sequences)
        task = TrainingTask(
            batches,
            batches.draw,
            lambda _, batch: supervised_update(learner, batch),
            validate=(lambda: loss_on(learner.policy, validation())) if validation else None,
            fixed_batch=sequences(range(size), share(size)) if arguments.probe_loss else None,
        )
        train(context, arguments, learner, task)
