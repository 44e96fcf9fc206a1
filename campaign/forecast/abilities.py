"""What a stage's trainer can do about saves: as it said in a run, or else as its stage and script suggest."""

import logging
import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from campaign.frameworks import Adapter, registry
from campaign.spec.recipe import RECIPES
from campaign.spec.stage import Stage

_MOST_READ = 1 << 20  # bytes of a script
_WORD = re.compile(r"[\w./-]+")
_CHECKPOINTER = re.compile(r"\bCheckpointer\(")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Abilities:
    """When a trainer saves, and what a failure leaves of the work since."""

    # The advice as it changes, the advice at its launch, or an interval of its own.
    interval: Literal["live", "launch", "own"] = "live"
    # Asked to leave, it saves at once, leaves after its own next save, or trains on until it is killed.
    when_asked: Literal["saves", "leaves", "ignores"] = "saves"
    on_failure: Literal["save-on-failure", "mirror"] | None = None
    source: str = "assumed"  # how we know

    @property
    def kind(self) -> str:
        """Its key in `KINDS`, or that of the nearest."""
        if self.on_failure:
            return "mirror" if self.on_failure == "mirror" else "replicas"
        return "own" if self.interval == "own" else "ordered"

    @property
    def can(self) -> tuple[str, ...]:
        return (self.on_failure,) if self.on_failure else ()


KINDS = {
    "own": Abilities("own", "ignores"),
    "ordered": Abilities(),
    "mirror": Abilities(on_failure="mirror"),
    "replicas": Abilities(on_failure="save-on-failure"),
}


def of_kind(kind: str, source: str) -> Abilities:
    return replace(KINDS[kind], source=source)


def abilities_of(stage: Stage, folder: Path, said: Collection[str] | None = None) -> Abilities:
    """`said` is what the trainer could do in the run, if there is one. `folder` holds its scripts."""
    if said is not None and "save" in said:
        kind = "replicas" if "save-on-failure" in said else "mirror" if "mirror" in said else "ordered"
        return of_kind(kind, "as it said in the run")
    if said is None and stage.recipe and (known := _of_recipe(stage, stage.recipe)):
        return known
    text, is_read = _command_and_scripts(stage, folder)
    if said is not None:
        return _without_orders(stage, text, "in the run it took no orders to save", "leave" in said)
    if _CHECKPOINTER.search(text):
        return _with_orders(stage, "its script has a Checkpointer")
    adapters = _usable_adapters(stage)
    for name, adapter in adapters.items():
        if stage.adapter == name or re.search(str(adapter.saves_for), text):
            return _with_orders(stage, f"the {name} adapter should load", adapter.saves_on_failure)
    if not adapters:
        return _without_orders(stage, text, "with its settings no adapter can order a save")
    if is_read:
        return _without_orders(stage, text, "its script names no trainer whose saves can be ordered")
    return _with_orders(stage, "its script was not found, so an adapter is taken to load")


def _of_recipe(stage: Stage, recipe: str) -> Abilities | None:
    """None unless it is laid out as the built-in ones are."""
    if not {"shards", "tensor_parallel"} <= RECIPES.load(recipe).arguments.model_fields.keys():
        return None
    if stage.checkpoints.on_failure is False:
        return of_kind("ordered", "a recipe with `on_failure: false`")
    data_ranks = stage.nodes * stage.ranks_per_node // stage.arguments.get("tensor_parallel", 1)
    replicas = data_ranks // (stage.arguments.get("shards") or max(1, data_ranks))
    if replicas > 1:
        return of_kind("replicas", f"a recipe with {replicas:,} replicas")
    return of_kind("mirror" if stage.nodes > 1 else "ordered", "a recipe without replicas")


def _with_orders(stage: Stage, source: str, saves_on_failure: bool = True) -> Abilities:
    """Only a run shows a script's layout, so it has replicas only if the stage asks for their use."""
    if saves_on_failure and stage.checkpoints.on_failure and stage.nodes * stage.ranks_per_node > 1:
        return of_kind("replicas", f"{source}, and `on_failure: true` implies replicas")
    return of_kind("ordered", source)


def _without_orders(stage: Stage, text: str, source: str, leaves: bool = False) -> Abilities:
    """A script may still follow the job's variables, or its signal."""
    abilities = Abilities("own", "leaves" if leaves else "ignores", source=source)
    if "CAMPAIGN_INTERVAL_FILE" in text:
        abilities = replace(abilities, interval="live")
    elif "CAMPAIGN_CHECKPOINT_SECONDS" in text:
        abilities = replace(abilities, interval="launch")
    if stage.signal or "CAMPAIGN_STOP_FILE" in text or "CAMPAIGN_DEADLINE" in text:
        abilities = replace(abilities, when_asked="saves")
    return abilities


def _usable_adapters(stage: Stage) -> dict[str, Adapter]:
    """Those that can order saves, and that this stage would let."""
    checkpoints = stage.checkpoints
    if not checkpoints.ordered or checkpoints.pattern or checkpoints.marker:
        return {}
    return {
        name: adapter
        for name, adapter in registry.adapters().items()
        if adapter.saves_for and stage.adapter in ("auto", name) and checkpoints.layout in ("auto", name)
    }


def _command_and_scripts(stage: Stage, folder: Path) -> tuple[str, bool]:
    """The command with the scripts that it or its shell scripts name, and whether any of them is Python."""
    command = stage.command or stage.function or ""
    texts, seen = [command if isinstance(command, str) else " ".join(command)], set[Path]()
    scripts: list[str] = []
    for text in texts:  # it grows
        for word in _WORD.findall(text):
            path = folder / (word if word.endswith((".py", ".sh")) else f"{word.replace('.', '/')}.py")
            if path not in seen and (found := _read_script(path)) is not None:
                (scripts if path.suffix == ".py" else texts).append(found)
            seen.add(path)
    return "\n".join([*texts, *scripts]), bool(scripts)


def _read_script(path: Path) -> str | None:
    try:
        if not path.is_file():
            return None
        with path.open(errors="replace") as file:
            return file.read(_MOST_READ)
    except OSError as error:
        log.debug("Cannot tell which trainer this is: %s", error)
        return None
