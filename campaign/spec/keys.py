"""The keys of a campaign, a stage and a site, as users write them."""

from typing import Annotated, Any, ClassVar

from campaign.frameworks import registry as frameworks
from campaign.spec import values
from campaign.spec.section_keys import (
    LAYOUT_SYNONYMS,
    BudgetKeys,
    CheckpointKeys,
    FaultKeys,
    GuardKeys,
    InputKeys,
    LimitKeys,
    NotifyKeys,
    OutputKeys,
    SignatureKeys,
    WandbKeys,
    WatchdogKeys,
)
from campaign.spec.values import (
    Command,
    DropNulls,
    Duration,
    Environment,
    Flag,
    Line,
    Name,
    Positive,
    Signal,
    Span,
    Spares,
    Text,
    Whole,
    choice,
    plugin_name,
    reading,
)
from campaign.spec.written import Written, key
from campaign_providers.clients import SCHEDULERS
from campaign_providers.launchers import LAUNCHERS

BODIES = ("command", "function", "recipe")
OWN_SITE_KEYS = ("account", "directives", "modules")  # stage keys that are short for those of its `site`


def _adapter(value: Any) -> str:
    """`auto`, `off`, or the name of an installed framework that has an adapter."""
    if isinstance(value, bool):
        return "auto" if value else "off"
    synonyms = {**LAYOUT_SYNONYMS, "transformers": "hf", "on": "auto", "none": "off", "no": "off"}
    synonyms |= {"true": "auto", "false": "off"}
    names = ("auto", "off", *frameworks.adapters())
    name: str = values.one_of(names, {word: name for word, name in synonyms.items() if name in names})(value)
    return name


def _module(value: Any) -> str:
    name = values.line(value)
    if name.endswith(".py") or not all(part.isidentifier() for part in name.split(".")):
        raise ValueError(f"{name} is not the name of a module, such as transformers or my_package.model")
    return name


def _expiry(value: Any) -> float | None:
    return None if values.word(value) in ("forever", "campaign") else values.span(value)


PAIR_TEST_SECONDS = 300


def _pair_test(value: Any) -> float:
    """The time limit of a round; zero for no tests."""
    if values.is_off(value):
        return 0
    if values.is_on(value):
        return PAIR_TEST_SECONDS
    try:
        seconds = values.duration(value)
    except ValueError:
        raise ValueError(
            f"expected true, false or a time limit such as 5m, not {values.shown(value)}"
        ) from None
    if 0 < seconds < 10:
        raise ValueError("a round needs at least 10s; write true for the default of 5m")
    return seconds


_LAUNCHES = {"rank": "ranks", "per-rank": "ranks", "node": "nodes", "per-node": "nodes"}


class StageKeys(Written):
    synonyms: ClassVar = {"partition": "queue", "project": "account", "environment": "env", "drills": "drill"}
    hints: ClassVar = {
        **dict.fromkeys(("depends_on", "needs", "requires"), "did you mean after?"),
        **dict.fromkeys(("args", "arguments", "params"), "did you mean with?"),
        **dict.fromkeys(("cmd", "run", "script"), "did you mean command?"),
        **dict.fromkeys(("time", "timeout"), "did you mean walltime?"),
        **dict.fromkeys(("steps", "lr", "seed", "batch_size"), "a recipe's arguments go under `with`"),
        **dict.fromkeys(("sweep", "grid", "strategy"), "did you mean matrix?"),
        "best": "it goes in an input, as in model: {from: tune.hf, best: score.accuracy}",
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
    matrix: dict[str, Any] = key("Keys as for --set, each with a list; one variant for each combination", {})
    nodes: Positive = key("Nodes that do the work; the job asks for nodes + spares", 1)
    spares: Spares = key("Idle nodes to swap in: a count, or a percentage of nodes", 0)
    min_nodes: Positive | None = key("Go on with as few as this when the spares run out")
    ranks_per_node: Positive | None = key("By default the site's")
    walltime: Span = key("The length of each job", 3600.0)
    min_walltime: Span | None = key("A job may be as short as this, if it then starts sooner")
    queue: Line | None = key("By default the site's, or else the first that fits")
    account: Line | None = key("The project to charge, in place of the site's")
    directives: list[Line] | None = key("#SBATCH or #PBS lines, in place of the site's")
    modules: list[Line] | None = key("Modules to load, in place of the site's")
    own_site: "StageSiteKeys | None" = key("Another site, or keys that replace the campaign's", None, "site")
    ahead: Whole = key("Jobs that `run` keeps queued behind the first", 0)
    budget: BudgetKeys | None = key("A limit on this stage's node-hours, within the campaign's")
    signal: Signal = key("Sent to the trainer when it should save and leave")
    grace: Duration | None = key("How long the trainer gets to save and leave")
    checkpoints: CheckpointKeys | None = key("Where checkpoints are, and which to keep")
    watchdog: WatchdogKeys | None = key("How long to wait before calling it a hang")
    limits: LimitKeys | None = key("Retry limits, each counted since the last progress")
    exclude_for: Annotated[float | None, reading(_expiry, {"type": ["string", "number"]})] = key(
        "How long a bad host stays excluded; by default for the campaign"
    )
    probe: Command = key("Your own check of a node; exit 0 means healthy")
    pair_test: Annotated[float, reading(_pair_test, {"type": ["boolean", "string", "number"]})] = key(
        "Test the nodes in pairs before each job trains: true, or the time limit of a round", False
    )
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
    tensorboard: Flag | None = key("Whether the metrics go to TensorBoard; by default if it is installed")
    wandb: WandbKeys | None = key("Send the metrics to Weights & Biases: true, offline or a project")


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


class StageSiteKeys(Written):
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
    scrontab: list[Line] = key("Slurm: the options of a timer, where scrontab takes the place of cron", [])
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


StageKeys.model_rebuild()


class SiteKeys(StageSiteKeys):
    defaults: StageKeys | None = key("Stage keys that lie under the campaign's own defaults")


class ProfileKeys(Written):
    name: Name | None = key("The campaign's name; by default the file's")
    site: SiteKeys | None = key("The machine")
    source: list[Line] | None = key("The paths to freeze, relative to this file")
    budget: BudgetKeys | None = key("A limit on the node-hours of all stages together")
    defaults: StageKeys | None = key("Keys for every stage")
    notify: NotifyKeys | None = key("A command or a webhook that is told what happens in any stage")
    stages: dict[str, StageKeys] = key("The stages, by name", {})


class CampaignKeys(ProfileKeys):
    profiles: dict[str, ProfileKeys] = key("Changes that --profile NAME applies", {})
