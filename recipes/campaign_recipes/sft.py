"""Supervised fine-tuning, with the loss on the answer."""

from typing import Any

from campaign_recipes.catalog import FineTune
from campaign_recipes.context import started
from campaign_recipes.data import examples
from campaign_recipes.data.rows import Position
from campaign_recipes.loop import Metrics, imitate, new_learner, train


def run(**given: Any) -> None:
    arguments = FineTune(**given)
    with started(arguments) as context:
        rows = context.rows("sft", lambda row: context.encoder.check(examples.lesson(row), answered=True))
        position = Position()
        learner = new_learner(context, arguments, lr=2e-5, small_lr=2e-3)

        def advance(step: int) -> Metrics:
            places = position.take(arguments.batch_size)
            mine = [rows.shuffled(places[at], arguments.seed) for at in context.layout.share(len(places))]
            return imitate(learner, [context.lesson(rows, index, rows[index]) for index in mine])

        train(context, arguments, learner, position, advance)
