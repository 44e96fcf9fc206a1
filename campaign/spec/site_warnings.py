"""What `check` and `run` say when a stage will start or run badly on its site."""

from collections.abc import Iterator

from campaign.spec.binding import binding_misfit
from campaign.spec.oneccl import oneccl_warning
from campaign.spec.stage import Stage

MOST_NODES_UNPACKED = 1000  # beyond this, ALCF has seen Python's imports crash Lustre


def site_warnings(stage: Stage) -> Iterator[str]:
    yield from filter(None, (binding_misfit(stage), oneccl_warning(stage)))
    if stage.nodes >= MOST_NODES_UNPACKED and not stage.pack and not stage.site.is_local:
        yield (
            f"on {MOST_NODES_UNPACKED:,} nodes or more, importing Python from a shared disk is slow and can "
            "crash it; set `pack: true`"
        )
