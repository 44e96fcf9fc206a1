"""How oneCCL starts on Intel GPUs under PALS, as on Aurora. That depends on who starts the ranks.

- Over MPI, each rank must be a process that `mpiexec` itself started. torchrun's children and forked ranks
  are not, so they use libfabric directly.
- With `CCL_KVS_MODE=mpi`, oneCCL calls MPI before it initialises it, and aborts unless the program has done
  so. The built-in recipes have. In the default mode, `pmi`, oneCCL initialises MPI by itself.
"""

import re
from collections.abc import Mapping

from campaign.spec.earlier_sites import EARLIER_ONECCL, is_doe_site
from campaign.spec.site import Site
from campaign.spec.stage import Stage

_OVER_MPI = {"CCL_PROCESS_LAUNCHER": "pmix", "CCL_ATL_TRANSPORT": "mpi"}
_WITHOUT_MPI = {"CCL_PROCESS_LAUNCHER": "none", "CCL_ATL_TRANSPORT": "ofi"}
_STARTS_MPI = "CAMPAIGN_STARTS_MPI"  # in the `env` of a command that starts MPI as the recipes do
_ASSIGNMENT = re.compile(r"""\b(CCL_\w+)=["']?(\w*)""")
_COMMENT = re.compile(r"(^|\s)#.*")


def oneccl_variables(stage: Stage, job_env: Mapping[str, str], earlier_site: bool = False) -> dict[str, str]:
    """What to set for the stage's command, over the job's environment. It holds nothing that the user set."""
    if not _has_oneccl(stage.site):
        return {}
    own = _users_own(stage, job_env, earlier_site)
    wanted = dict(_OVER_MPI if _mpiexec_starts_ranks(stage) else _WITHOUT_MPI)
    over_mpi = (wanted | own)["CCL_ATL_TRANSPORT"] == "mpi"
    wanted["CCL_KVS_MODE"] = "mpi" if _starts_mpi(stage) and over_mpi else "pmi"
    return {name: value for name, value in wanted.items() if name not in own}


def with_oneccl_of(stage: Stage, model: Stage | None) -> Stage:
    """`stage`, whose ranks call `campaign.train.setup()`, in the mode of `model`, or else of a recipe.

    The values are still chosen in the job, where what `setup` has exported is known.
    """
    if not _has_oneccl(stage.site):
        return stage
    env = stage.env | ({_STARTS_MPI: "1"} if model is None or _starts_mpi(model) else {})
    return stage.model_copy(update={"mpi": _mpiexec_starts_ranks(model or stage), "env": env})


def oneccl_warning(stage: Stage) -> str | None:
    if not _has_oneccl(stage.site):
        return None
    own = _users_own(stage, _set_by_setup(stage.site), earlier_site=False)
    if stage.launch == "nodes" and own.items() & _OVER_MPI.items():
        return (
            "oneCCL is set to use MPI, which ranks that torchrun starts cannot; drop it from `env` or `setup`"
        )
    if stage.launch == "once" and stage.nodes > 1 and stage.mpi is None and "CCL_ATL_TRANSPORT" not in own:
        return (
            "oneCCL will use MPI; set `mpi: true` if the command starts each rank with mpiexec, "
            "and `mpi: false` if not"
        )
    return None


def _has_oneccl(site: Site) -> bool:
    return site.launcher == "pals" and "ZE_FLAT_DEVICE_HIERARCHY" in site.env


def _starts_mpi(stage: Stage) -> bool:
    return (stage.function or "").startswith("campaign_recipes.") or _STARTS_MPI in stage.env


def _mpiexec_starts_ranks(stage: Stage) -> bool:
    """A `once` command is taken to run mpiexec, and a lone rank on a node to fork ranks of its own."""
    if stage.launch == "nodes":
        return False
    if stage.mpi is not None:
        return stage.mpi
    return stage.launch == "once" or stage.ranks_per_node > 1


def _set_by_setup(site: Site) -> dict[str, str]:
    return dict(_ASSIGNMENT.findall(_COMMENT.sub("", "\n".join(site.setup))))


def _users_own(stage: Stage, job_env: Mapping[str, str], earlier_site: bool) -> dict[str, str]:
    """Those of `env`, and those of the job's environment that ALCF's module has not put there."""
    site, by_setup = stage.site, _set_by_setup(stage.site)
    # The module does not choose this mode, so a script that `setup` sources has exported ALCF's whole block.
    has_block = job_env.get("CCL_KVS_MODE") == "mpi" and "CCL_KVS_MODE" not in site.env | by_setup
    exported = {
        name: value
        for name, value in job_env.items()
        if has_block or name in by_setup or _OVER_MPI.get(name) != value
    }
    built_in = EARLIER_ONECCL if earlier_site and is_doe_site(site) else {}
    given = {
        name: value
        for name, value in (exported | site.env).items()
        if built_in.get(name) != value or by_setup.get(name) == value
    }
    return {name: value for name, value in (given | stage.env).items() if name in EARLIER_ONECCL}
