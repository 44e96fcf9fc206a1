"""Supervised fine-tuning, with the loss on the answer."""

from typing import Any

from campaign_recipes.catalog import FineTune
from campaign_recipes.context import started
from campaign_recipes.data import examples
from campaign_recipes.data.encoding import TokenSequence
from campaign_recipes.data.rows import Position
from campaign_recipes.loop import Metrics, new_learner, supervised_update, train


def run(**given: Any) -> None:
    arguments = FineTune(**given)
    with started(arguments) as context:
        rows = context.rows(
            "sft", lambda row: context.encoder.check(examples.with_answer(row), answered=True)
        )
        position = Position()
        learner = new_learner(context, arguments, lr=2e-5, small_lr=2e-3)

        def draw() -> range:
            return position.take(arguments.batch_size)

        def sequences(places: range) -> list[TokenSequence]:
            mine = [rows.shuffled(places[at], arguments.seed) for at in context.layout.share(len(places))]
            return [context.supervised(rows, index, rows[index]) for index in mine]

        def learn(step: int, places: range) -> Metrics:
            return supervised_update(learner, sequences(places))

        fixed = sequences(range(arguments.batch_size)) if arguments.probe_loss else None
        train(context, arguments, learner, position, draw, learn, fixed)
