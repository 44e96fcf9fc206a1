"""The keys of a campaign file, as users write them."""

from typing import Annotated, Any, ClassVar

from pydantic import Field, model_validator

from campaign.frameworks import registry as frameworks
from campaign.spec import values
from campaign.spec.checkpoint_pattern import CheckpointPattern, check_marker
from campaign.spec.model import Model
from campaign.spec.tree import Bare, is_blank, is_null
from campaign.spec.values import (
    ArtifactType,
    Command,
    DropNulls,
    Duration,
    Environment,
    Factor,
    Flag,
    Interval,
    Limit,
    Line,
    Name,
    Pattern,
    Positive,
    Share,
    Signal,
    Span,
    Spares,
    Text,
    Whole,
    choice,
    plugin_name,
    reading,
)
from campaign_providers.clients import SCHEDULERS
from campaign_providers.launchers import LAUNCHERS

BODIES = ("command", "function", "recipe")


class Written(Model):
    """A mapping of known keys, in which null asks for the default."""

    shorthand: ClassVar[str | None] = None  # the key that a lone scalar stands for
    synonyms: ClassVar[dict[str, str]] = {}
    hints: ClassVar[dict[str, str]] = {}  # for keys that people expect here

    @classmethod
    def expand(cls, scalar: Any) -> dict[str, Any] | None:
        """The mapping that a scalar in its place stands for."""
        return {cls.shorthand: scalar} if cls.shorthand else None

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        return {key: value for key, value in data.items() if is_blank(value) or not is_null(value)}


def key(description: str, default: Any = None, alias: str | None = None) -> Any:
    return Field(default, description=description, alias=alias)


def _reference(value: Any) -> Any:
    """Text, or what the Python API passes: an `Input`, an artifact or a path."""
    return values.text(value) if isinstance(value, str | Bare | dict | list) else value


class InputKeys(Written):
    shorthand = "from"
    synonyms: ClassVar = {"source": "from"}

    source: Annotated[Any, reading(_reference, {"type": "string"})] = key(
        "STAGE, STAGE.OUTPUT, STAGE@STEP, STAGE@every:N, an artifact, a path or hf://ORG/MODEL", ..., "from"
    )
    type: ArtifactType | None = key("The type that it must have")


class OutputKeys(Written):
    shorthand = "type"
    hints: ClassVar = dict.fromkeys(("path", "dir", "folder", "to", "source"), "did you mean from?")

    type: ArtifactType = key("What the output is", ...)
    name: Line | None = key("The name under which it is stored; by default the output's own")
    place: Line | None = key(
        "Where the script writes it: relative to its working folder, or absolute", None, "from"
    )


_LAYOUT_SYNONYMS = {
    "huggingface": "hf",
    "hf-trainer": "hf",
    "trl": "hf",
    "ezpz": "marker",
    "olmo-core": "olmo",
}
_LAYOUT_SCHEMA = {"type": "string", "examples": ["auto", *frameworks.BUILT_IN]}


def _layout(value: Any) -> str:
    """`auto`, or the name of an installed framework that has a checkpoint layout."""
    name: str = values.one_of(("auto", *frameworks.names()), _LAYOUT_SYNONYMS)(value)
    if name != "auto":
        frameworks.find_layout(name)
    return name


def _adapter(value: Any) -> str:
    """`auto`, `off`, or the name of an installed framework that has an adapter."""
    if isinstance(value, bool):
        return "auto" if value else "off"
    synonyms = {**_LAYOUT_SYNONYMS, "transformers": "hf", "on": "auto", "none": "off", "no": "off"}
    synonyms |= {"true": "auto", "false": "off"}
    names = ("auto", "off", *frameworks.adapters())
    name: str = values.one_of(names, {word: name for word, name in synonyms.items() if name in names})(value)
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


_EVENTS = {"done": "finished", "finish": "finished", "fail": "failed", "exclude": "excluded"}


class NotifyKeys(Written):
    synonyms: ClassVar = {"url": "webhook", "events": "on"}

    command: Command = key("Gets each event as JSON on its standard input")
    webhook: Annotated[str, reading(_address, {"type": "string"})] | None = key(
        "Gets each event as a JSON POST"
    )
    on: list[
        Annotated[
            str, choice("finished", "failed", "rollback", "excluded", "stalled", "warning", synonyms=_EVENTS)
        ]
    ] = key("The events to tell of; by default all", [])

    @classmethod
    def expand(cls, scalar: Any) -> dict[str, Any] | None:
        return {"webhook" if values.word(scalar).startswith(("http://", "https://")) else "command": scalar}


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


def _module(value: Any) -> str:
    name = values.line(value)
    if name.endswith(".py") or not all(part.isidentifier() for part in name.split(".")):
        raise ValueError(f"{name} is not the name of a module, such as transformers or my_package.model")
    return name


def _expiry(value: Any) -> float | None:
    return None if values.word(value) in ("forever", "campaign") else values.span(value)


_LAUNCHES = {"rank": "ranks", "per-rank": "ranks", "node": "nodes", "per-node": "nodes"}


class StageKeys(Written):
    synonyms: ClassVar = {"partition": "queue", "environment": "env", "drills": "drill"}
    hints: ClassVar = {
        "site": "a campaign has one site, named at the top of the file",
        "account": "it belongs to the site: site: {name: ..., account: ...}",
        **dict.fromkeys(("depends_on", "needs", "requires"), "did you mean after?"),
        **dict.fromkeys(("args", "arguments", "params"), "did you mean with?"),
        **dict.fromkeys(("cmd", "run", "script"), "did you mean command?"),
        **dict.fromkeys(("time", "timeout"), "did you mean walltime?"),
        **dict.fromkeys(("steps", "lr", "seed", "batch_size"), "a recipe's arguments go under `with`"),
        "retries": "did you mean limits.attempts?",
    }

    command: Command = key("Text for bash, or a list that is executed as it is")
    function: Line | None = key("A Python function, as package.module:name")
    recipe: Line | None = key("A recipe, such as pretrain, sft, grpo or evaluate")
    arguments: dict[str, Any] = key("The arguments of the recipe or function", {}, "with")
    env: Environment = key("Environment variables, taken as text", {})
    launch: Annotated[str, choice("ranks", "nodes", "once", synonyms=_LAUNCHES)] = key(
        "Run once per rank, once per node, or once", "ranks"
    )
    adapter: Annotated[str, reading(_adapter, {"type": ["string", "boolean"]})] = key(
        "Which framework's adapter follows the trainer from inside: auto, off or a name", "auto"
    )
    inputs: Annotated[dict[str, InputKeys], DropNulls] = key("What the stage reads, by name", {})
    outputs: Annotated[dict[str, OutputKeys], DropNulls] = key("What the stage commits, by name", {})
    main_output: Line | None = key("The output that the stage's bare name stands for")
    after: list[Line] = key("Stages that must be done first", [])
    nodes: Positive = key("Nodes that do the work; the job asks for nodes + spares", 1)
    spares: Spares = key("Idle nodes to swap in: a count, or a percentage of nodes", 0)
    min_nodes: Positive | None = key("Go on with as few as this when the spares run out")
    ranks_per_node: Positive | None = key("By default the site's")
    walltime: Span = key("The length of each job", 3600.0)
    queue: Line | None = key("By default the site's, or else the first that fits")
    ahead: Whole = key("Jobs that `run` keeps queued behind the first", 0)
    signal: Signal = key("Sent to the trainer when it should save and leave")
    grace: Duration | None = key("How long the trainer gets to save and leave")
    checkpoints: CheckpointKeys | None = key("Where checkpoints are, and which to keep")
    watchdog: WatchdogKeys | None = key("How long to wait before calling it a hang")
    limits: LimitKeys | None = key("Budgets, each counted since the last progress")
    exclude_for: Annotated[float | None, reading(_expiry, {"type": ["string", "number"]})] = key(
        "How long a bad host stays excluded; by default for the campaign"
    )
    probe: Command = key("Your own check of a node; exit 0 means healthy")
    signatures: list[SignatureKeys] = key("Your additions to the table of log messages", [])
    notify: NotifyKeys | None = key("A command or a webhook that is told what happens")
    drill: list[FaultKeys] = key("Failures to rehearse", [])
    restart: Annotated[str, choice("cold", "warm")] | None = key(
        "warm forks the ranks from a parent that has done the imports; the default of the built-in recipes"
    )
    preload: list[Annotated[str, reading(_module, {"type": "string"})]] = key(
        "Modules that the warm parent imports, besides torch", []
    )
    mpi: Flag | None = key("Whether the ranks use MPI, which rules out forking them")
    pack: Flag = key("Unpack the code and the Python environment on each node's own disk", False)
    guard: GuardKeys | None = key("When the loss is bad enough to roll back, or off")


class TierKeys(Written):
    max_nodes: Positive = key("Jobs of up to this many nodes", ...)
    max_walltime: Span = key("may run this long", ...)


class QueueKeys(Written):
    min_nodes: Positive = key("The smallest job", 1)
    max_nodes: Positive | None = key("The largest job")
    min_walltime: Duration = key("The shortest job", 0.0)
    max_walltime: Span | None = key("The longest job")
    tiers: list[TierKeys] = key("Where the longest job depends on its size", [])
    max_jobs: Positive | None = key("Jobs that a user may have, running or queued")
    chaining: Flag = key("Whether a job may submit another", True)
    automatic: Flag = key("Whether it may be chosen when no queue is named", True)
    qos: Flag = key("Slurm: it is a QOS and not a partition", False)


_SCHEDULER_SYNONYMS = {"pbspro": "pbs", "openpbs": "pbs"}


class SiteKeys(Written):
    shorthand = "name"
    synonyms: ClassVar = {"partition": "queue", "project": "account", "file": "extends", "base": "extends"}

    name: Line | None = key("A built-in site or a site file; in a site file, its own name")
    extends: Line | None = key("The built-in site or site file to start from")
    scheduler: Annotated[str, plugin_name(SCHEDULERS, _SCHEDULER_SYNONYMS)] = key("The batch system", "local")
    launcher: Annotated[str, plugin_name(LAUNCHERS)] | None = key("What starts ranks")
    launcher_args: list[Text] = key("Added when ranks are launched", [])
    cpu_bind: Line | None = key("The launcher's --cpu-bind")
    account: Line | None = key("The project to charge")
    needs_account: Flag = key("Whether jobs without an account are refused", False)
    queue: Line | None = key("The queue of stages that name none")
    queues: Annotated[dict[str, QueueKeys], DropNulls] = key("Queues and their limits, best first", {})
    chaining: Flag = key("Whether a job may submit another", True)
    directives: list[Line] = key("More #SBATCH or #PBS lines", [])
    select: Text = key("PBS: resources of each chunk", "")
    filesystems: list[Line] = key("PBS: the file systems that jobs need", [])
    module_paths: list[Line] = key("Folders for `module use`", [])
    modules: list[Line] = key("Modules to load", [])
    setup: list[Text] = key("Shell lines that run after the modules are loaded", [])
    env: Environment = key("Environment variables, taken as text", {})
    ranks_per_node: Positive = key("For stages that do not say", 1)
    devices_per_node: Whole = key("What a healthy node shows; 0 skips the check", 0)
    node_local: Line | None = key("A folder on each node's own disk")
    python: Line | None = key("Runs recipes and functions")
    node_mtbf: Span | None = key("The assumed time between failures of one node")
    survive_node_loss: Flag = key("Whether a job with spares asks to outlive a node", True)
    defaults: StageKeys | None = key("Stage keys that lie under the campaign's own defaults")


class ProfileKeys(Written):
    name: Name | None = key("The campaign's name; by default the file's")
    site: SiteKeys | None = key("The machine")
    source: list[Line] | None = key("The paths to freeze, relative to this file")
    defaults: StageKeys | None = key("Keys for every stage")
    notify: NotifyKeys | None = key("A command or a webhook that is told what happens in any stage")
    stages: dict[str, StageKeys] = key("The stages, by name", {})


class CampaignKeys(ProfileKeys):
    profiles: dict[str, ProfileKeys] = key("Changes that --profile NAME applies", {})
