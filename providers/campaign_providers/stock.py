"""Read a Parsl provider instance as plain data, so that jobs can do without it and without Parsl."""

import re
from typing import Any

_KINDS = {
    "parsl.LocalProvider": "local",
    "parsl.SlurmProvider": "slurm",
    "parsl.PBSProProvider": "pbs",
    "campaign_providers.LocalJobProvider": "local",
    "campaign_providers.SlurmJobProvider": "slurm",
    "campaign_providers.PBSJobProvider": "pbs",
}


def site_from_provider(provider: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The site's fields, then the defaults for stages. What the provider leaves unset is left out."""
    lineage = (f"{cls.__module__.partition('.')[0]}.{cls.__name__}" for cls in type(provider).__mro__)
    origin = next((name for name in lineage if name in _KINDS), None)
    if origin is None:
        given = f"the class {provider.__name__}" if isinstance(provider, type) else type(provider).__name__
        raise TypeError(
            f"a campaign cannot run on {given}; pass an instance of Parsl's LocalProvider, SlurmProvider "
            "or PBSProProvider, or of one of the providers in campaign_providers.parsl_providers"
        )
    kind = _KINDS[origin]
    account = getattr(provider, "account", None)
    queue = getattr(provider, "partition", None) or getattr(provider, "queue", None)
    directives = directive_lines(getattr(provider, "scheduler_options", None) or "")
    select = (getattr(provider, "select_options", None) or "").strip(": ")
    if origin == "parsl.SlurmProvider":
        directives = _slurm_directives(provider, directives)
    if origin == "parsl.PBSProProvider" and provider.cpus_per_node != 1 and "ncpus=" not in select:
        select = f"ncpus={provider.cpus_per_node}:{select}".rstrip(":")
    setup = (provider.worker_init or "").strip().splitlines()
    site = {"name": kind, "scheduler": kind, "account": account, "queue": queue}
    site |= {"directives": list(directives), "select": select, "setup": setup}
    defaults: dict[str, Any] = {"nodes": provider.nodes_per_block}
    if walltime := getattr(provider, "walltime", None):
        defaults["walltime"] = walltime_seconds(walltime)
    return {key: value for key, value in site.items() if value}, defaults


def directive_lines(options: str) -> tuple[str, ...]:
    """Parsl's `scheduler_options` without the markers and comments."""
    directives = []
    for line in filter(None, map(str.strip, options.splitlines())):
        if marked := re.fullmatch(r"#(?:SBATCH|PBS)\s+(.*?)(?:\s+#[^'\"]*)?", line):
            directives.append(marked[1])
        elif not line.startswith("#"):
            raise ValueError(
                f"scheduler_options takes #SBATCH or #PBS lines, and commands go in worker_init: {line!r}"
            )
    return tuple(directives)


def walltime_seconds(walltime: str) -> int:
    found = re.fullmatch(r"(?:(\d+)-)?(\d+):(\d+):(\d+)", str(walltime).strip())
    if not found:
        raise ValueError(f"a provider's walltime is HH:MM:SS or D-HH:MM:SS, not {walltime!r}")
    days, hours, minutes, seconds = (int(part or 0) for part in found.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


def _slurm_directives(provider: Any, folded: tuple[str, ...]) -> tuple[str, ...]:
    """Its constructor folds most arguments into `scheduler_options`, and its `submit` adds the rest."""
    own_fields = (f"--partition={provider.partition}", f"--account={provider.account}")
    directives = [line for line in folded if line not in own_fields]
    if not provider.exclusive and not any("--exclusive" in line for line in directives):
        directives.append("--oversubscribe")
    if provider.mem_per_node is not None:
        directives.append(f"--mem={provider.mem_per_node}g")
    if provider.cores_per_node is not None:
        directives.append(f"--mincpus={provider.cores_per_node}")
    return tuple(directives)
