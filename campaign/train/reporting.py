"""This library's side of the trainer protocol: what it tells the job, and what the job has told it."""

from campaign.node.trainer.link import report
from campaign.node.trainer.protocol import Capability, HelloReport, read_settings, spans

_can: set[Capability] = set()


def announce(*can: Capability, step: int | None = None) -> None:
    """On rank 0: add to what this trainer can do. `step` is the one that it has resumed at."""
    _can.update(can)
    hello: HelloReport = {"kind": "hello", "name": "campaign.train", "can": sorted(_can)}
    if step is not None:
        hello["step"] = step
    report(hello)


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
