"""Whether a site's CPU binding, which is written for a certain number of ranks on a node, fits a stage."""

import re

from campaign.spec.site import Site
from campaign.spec.stage import Stage

# One entry for each rank: PALS's list and masks, Slurm's maps and masks, and Hydra's list.
_LIST = re.compile(r"(?:\w+,)*(?P<kind>list|mask|(?:map|mask)_(?:cpu|ldom)|user)[:=](?P<entries>.+)")
# Built-in bindings that give each rank a share of a node without a list, and for how many ranks they are.
_SHARES: dict[tuple[str | None, tuple[str, ...]], int] = {
    ("cores", ("--cpus-per-task=32",)): 4,  # Perlmutter
    ("depth", ("--depth", "16")): 4,  # Polaris, as earlier releases froze it
    (None, ("--cpus-per-task=7", "--gpus-per-node=8")): 8,  # Frontier, likewise
}


def binding_misfit(stage: Stage) -> str | None:
    """What to tell the user if the stage's ranks cannot have the site's binding, and so run unbound."""
    ranks = _written_for(stage.site)
    if stage.launch != "ranks" or ranks in (None, stage.ranks_per_node):
        return None
    return (
        f"the CPU binding of {stage.site.name} is for {ranks} ranks a node and not {stage.ranks_per_node}, "
        "so each rank may run on any core; to bind them, set site.cpu_bind"
    )


def _written_for(site: Site) -> int | None:
    """None unless the binding is for the site's own layout. Any other is the user's, and is passed on."""
    ranks = _SHARES.get((site.cpu_bind, site.launcher_args))
    if listed := _LIST.fullmatch(site.cpu_bind or ""):
        entries = listed["entries"].split(":" if listed["kind"] in ("list", "mask") else ",")
        repeats = (entry.partition("*")[2] for entry in entries)  # Slurm's 0x0f*4
        ranks = sum(int(count) if count.isdecimal() else 1 for count in repeats)
    return ranks if ranks != 1 and ranks in (site.ranks_per_node, site.devices_per_node) else None
