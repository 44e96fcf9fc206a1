"""The keys of the mappings inside a stage, such as `checkpoints` and `notify`, as users write them."""

import re
from typing import Annotated, Any, ClassVar

from campaign.frameworks import registry as frameworks
from campaign.spec import values
from campaign.spec.checkpoint_pattern import CheckpointPattern, check_marker
from campaign.spec.tree import Bare
from campaign.spec.values import (
    ArtifactType,
    Command,
    Factor,
    Flag,
    Interval,
    Limit,
    Line,
    Pattern,
    Positive,
    Share,
    Text,
    Whole,
    choice,
    reading,
)
from campaign.spec.written import Written, key


def _reference(value: Any) -> Any:
    """Text, or what the Python API passes: an `Input`, an artifact or a path."""
    return values.text(value) if isinstance(value, str | Bare | dict | list) else value


def _metric(value: Any) -> str:
    if isinstance(value, dict | list):
        raise ValueError("expected STAGE.METRIC, as in `best: score.accuracy` or `best: lowest score.loss`")
    return values.line(value)


class InputKeys(Written):
    shorthand = "from"
    synonyms: ClassVar = {"source": "from"}
    hints: ClassVar = dict.fromkeys(
        ("goal", "mode", "direction", "min", "max", "lowest", "highest", "minimize", "maximize"),
        "write `best: lowest STAGE.METRIC` or `best: highest STAGE.METRIC`",
    )

    source: Annotated[Any, reading(_reference, {"type": "string"})] = key(
        "STAGE, STAGE.OUTPUT, STAGE@STEP, STAGE@every:N, an artifact, a path or hf://ORG/MODEL", ..., "from"
    )
    type: ArtifactType | None = key("The type that it must have")
    best: Annotated[str, reading(_metric, {"type": "string"})] | None = key(
        "Take one variant of a sweep, by STAGE.METRIC; `lowest` or `highest` may stand in front"
    )


class OutputKeys(Written):
    shorthand = "type"
    hints: ClassVar = dict.fromkeys(("path", "dir", "folder", "to", "source"), "did you mean from?")

    type: ArtifactType = key("What the output is", ...)
    name: Line | None = key("The name under which it is stored; by default the output's own")
    place: Line | None = key(
        "Where the script writes it: relative to its working folder, or absolute", None, "from"
    )


LAYOUT_SYNONYMS = {
    "huggingface": "hf",
    "hf-trainer": "hf",
    "trl": "hf",
    "ezpz": "marker",
    "olmo-core": "olmo",
}
_LAYOUT_SCHEMA = {"type": "string", "examples": ["auto", *frameworks.BUILT_IN]}


def _layout(value: Any) -> str:
    """`auto`, or the name of an installed framework that has a checkpoint layout."""
    name: str = values.one_of(("auto", *frameworks.names()), LAYOUT_SYNONYMS)(value)
    if name != "auto":
        frameworks.find_layout(name)
    return name


def _pattern(value: Any) -> str:
    return "/".join(CheckpointPattern.parse(values.line(value)).parts)


def _marker(value: Any) -> str:
    return check_marker(values.line(value))


def _keep(value: Any) -> int | None:
    return None if values.word(value) == "all" else values.positive(value)


class CheckpointKeys(Written):
    path: Text | None = key("Where the trainer saves; by default inside the run directory")
    layout: Annotated[str, reading(_layout, _LAYOUT_SCHEMA)] = key("Whose layout it is", "auto")
    pattern: Annotated[str | None, reading(_pattern, {"type": "string"})] = key(
        "A glob for the checkpoints, such as ckpt_{step}.pt; with no {step}, one that is overwritten"
    )
    marker: Annotated[str | None, reading(_marker, {"type": "string"})] = key(
        "The file that the trainer writes last, in each checkpoint or beside it"
    )
    every: Interval = key("The advised time between saves, or auto", "auto")
    keep: Annotated[int | None, reading(_keep, {"type": ["integer", "string"], "minimum": 1})] = key(
        "How many of the newest to keep, or all"
    )
    keep_every: Positive | None = key("Also keep those whose step is a multiple of this")
    on_failure: Flag | None = key("Whether the surviving ranks save the current step after a failure")


class WatchdogKeys(Written):
    startup: Limit = key("The longest wait for the first step")
    step: Limit = key("The longest wait for a later step; learned by default")
    idle: Limit = key("The longest silence, where there is no sign of progress at all")
    node: Limit = key("The longest wait for a node's heartbeat")

    @classmethod
    def expand(cls, scalar: Any) -> dict[str, Any] | None:
        return dict.fromkeys(("startup", "step", "idle"), scalar) if values.is_off(scalar) else None


class LimitKeys(Written):
    repeats: Positive | None = key("Attempts that end with a software error, or at one step")
    attempts: Positive | None = key("Failed attempts of any kind")
    jobs: Positive | None = key("Jobs")
    walltimes: Positive | None = key("Jobs that ran to their deadline")
    preemptions: Positive | None = key("Jobs that the scheduler preempted or shortened")


def _node_hours(value: Any) -> float | None:
    if values.word(value) in ("unlimited", "none", "off"):
        return None
    try:
        return values.factor(value)
    except ValueError as error:
        raise ValueError(f"{error}; write it like 250000 or 0.5, with no unit or separator") from None


class BudgetKeys(Written):
    shorthand = "node_hours"
    hints: ClassVar = dict.fromkeys(
        ("hours", "gpu_hours", "core_hours", "cpu_hours"), "a budget is in node_hours: nodes times hours"
    )

    node_hours: Annotated[
        float | None, reading(_node_hours, {"type": ["number", "string"], "examples": [250000, "off"]})
    ] = key("The most that the scheduler may charge, with spares and failed jobs")


_LOSS_KINDS = {**dict.fromkeys(("grpo", "ppo", "rl"), "policy"), "supervised": "loss"}


class GuardKeys(Written):
    shorthand = "enabled"
    hints: ClassVar = {"nan": "a NaN that lasts is always rolled back; `skips` says how long it may last"}

    enabled: Flag = key("Whether the loss is watched", True)
    kind: Annotated[str, choice("auto", "loss", "policy", synonyms=_LOSS_KINDS)] = key(
        "policy is a loss that hovers around zero, as in GRPO", "auto"
    )
    patience: Positive | None = key("Steps that a rise may last")
    rise: Share | None = key("The least rise that is rolled back, as a share of the loss")
    sigmas: Factor | None = key("The least rise that is rolled back, in units of the run's noise")
    drift: Share | None = key("The least slow rise that is warned of, as a share of the loss")
    skips: Whole | None = key("Steps in a row that may have no finite loss")
    max_skipped: Whole | None = key("Steps of a stage whose batches may be left out after rollbacks")
    collapse: Flag = key("Whether a sudden fall to zero is rolled back", True)
    rollbacks: Whole | None = key("Rollbacks at one place, after which the stage stops")
    check: Command = key("Your own check of a checkpoint; exit 0 means good")


def _address(value: Any) -> str:
    if not (address := values.line(value)).startswith(("http://", "https://", "$")):
        raise ValueError("is not an http:// or https:// address, nor a $VARIABLE that holds one")
    return address


def _mail_addresses(value: Any) -> str:
    addresses = [address.strip() for address in values.line(value).split(",")]
    if not all(re.fullmatch(r"\w[\w.+-]*(@[\w.-]+)?", address, re.ASCII) for address in addresses):
        raise ValueError("is not a mail address such as me@example.org, nor several with commas between them")
    return ",".join(addresses)


_EVENTS = {"done": "finished", "finish": "finished", "fail": "failed", "exclude": "excluded"}


class NotifyKeys(Written):
    synonyms: ClassVar = {"url": "webhook", "events": "on", "email": "mail"}

    command: Command = key("Gets each event as JSON on its standard input")
    webhook: Annotated[str, reading(_address, {"type": "string"})] | None = key(
        "Gets each event as a JSON POST"
    )
    mail: Annotated[str, reading(_mail_addresses, {"type": "string"})] | None = key(
        "Gets the scheduler's mail about a job that fails, or that leaves a stage stalled"
    )
    on: list[
        Annotated[
            str,
            choice(
                "finished", "failed", "rollback", "excluded", "stalled", "budget", "warning", synonyms=_EVENTS
            ),
        ]
    ] = key("The events to tell of; by default all", [])
    stalled_after: Limit = key("How long without progress, in the queue too, before a person is needed")

    @classmethod
    def expand(cls, scalar: Any) -> dict[str, Any] | None:
        return {"webhook" if values.word(scalar).startswith(("http://", "https://")) else "command": scalar}


class WandbKeys(Written):
    hints: ClassVar = dict.fromkeys(("key", "api_key", "token"), "use `wandb login`, or WANDB_API_KEY")

    enabled: Flag = key("Whether the stage's metrics go to Weights & Biases", True)
    project: Line | None = key("By default WANDB_PROJECT, or else the campaign's name")
    entity: Line | None = key("The user or team; by default W&B's own choice")
    mode: Annotated[str, choice("online", "offline")] | None = key(
        "offline writes files for `wandb sync`; by default W&B's own choice"
    )

    @classmethod
    def expand(cls, scalar: Any) -> dict[str, Any] | None:
        """`true`, `off`, `offline` or a project's name."""
        if values.is_on(scalar) or values.is_off(scalar):
            return {"enabled": values.is_on(scalar)}
        return {"mode" if values.word(scalar) in ("online", "offline") else "project": scalar}


_FAULTS = {
    **dict.fromkeys(("sigabrt", "abrt", "crash"), "abort"),
    **dict.fromkeys(("stall", "wedge"), "hang"),
    **dict.fromkeys(("frozen", "frozen-host", "freeze-host", "freeze-node", "sigstop"), "freeze"),
}
FAULT_WORDS = ("abort", "hang", "freeze", *_FAULTS)


class FaultKeys(Written):
    shorthand = "step"
    synonyms: ClassVar = {
        **dict.fromkeys(("at", "at_step"), "step"),
        **dict.fromkeys(("kind", "type", "action", "inject"), "fault"),
        "host": "node",
    }

    step: Whole = key("The step at which it happens, once", ...)
    fault: Annotated[str, choice("abort", "hang", "freeze", synonyms=_FAULTS)] = key("What happens", "abort")
    node: Whole | None = key("An index into the active hosts, from 0; by default one not hit before")

    @classmethod
    def expand(cls, scalar: Any) -> dict[str, Any] | None:
        """`100`, `hang@100` or `hang at step 100`."""
        words = [word for word in values.word(scalar).replace("@", " ").split() if word not in ("at", "step")]
        return dict(zip(("fault", "step"), words, strict=True)) if len(words) == 2 else {"step": scalar}


_SCOPES = ("hardware", "fabric", "storage", "software", "dynamics", "scheduler", "none")


class SignatureKeys(Written):
    pattern: Pattern = key("A regular expression; a group named host or rank names the culprit", ...)
    scope: Annotated[str, choice(*_SCOPES)] = key("What a match means", ...)
