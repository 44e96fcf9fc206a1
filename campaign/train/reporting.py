"""This library's side of the trainer protocol: what it tells the job, and what the job has told it."""

import os
from collections.abc import Mapping
from typing import Any

from campaign.node.trainer.link import report
from campaign.node.trainer.metrics import numbers_in
from campaign.node.trainer.protocol import Capability, HelloReport, read_settings, spans

_can: set[Capability] = set()


def announce(*can: Capability, step: int | None = None, from_mirror: bool = False) -> None:
    """On rank 0: add to what this trainer can do. `step` is the one that it has resumed at."""
    _can.update(can)
    hello: HelloReport = {"kind": "hello", "name": "campaign.train", "can": sorted(_can)}
    if step is not None:
        hello["step"] = step
    if from_mirror:
        hello["from_mirror"] = True
    report(hello)


def withdraw(capability: Capability) -> None:
    _can.discard(capability)
    report({"kind": "hello", "name": "campaign.train", "can": sorted(_can), "cannot": [capability]})


def report_metrics(step: int, values: Mapping[str, Any]) -> None:
    """Keep these numbers for the report, TensorBoard and W&B. Only rank 0's count; it never waits.

    Tensors of one element are read, and what is not a number is left out. Outside a job it does nothing.
    """
    if runs_in_a_job() and os.environ.get("RANK", "0") == "0":
        report({"kind": "metrics", "step": int(step), "values": numbers_in(values)})


def guard_is_off() -> bool:
    return not read_settings().get("guard", True)


def runs_in_a_job() -> bool:
    return bool(read_settings())


def steps_to_replay() -> list[range]:
    return spans(read_settings().get("replay", []))


def steps_to_skip() -> list[range]:
    return spans(read_settings().get("skip", []))


def report_origin(step: int, host: str) -> None:
    """A value went bad on a rank of this host by itself, and not by way of another's."""
    report({"kind": "not-finite", "step": step, "host": host})
