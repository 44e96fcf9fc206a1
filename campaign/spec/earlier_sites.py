"""What the built-in DOE sites were in earlier releases, whose frozen stages keep that until an update.

A version that has such a site lists `site` in its `predates`. The site itself cannot tell, since users can
override all of it.
"""

from collections.abc import Collection
from typing import Any

from campaign.spec.site import Site
from campaign.spec.values import duration

# What Aurora's file had for every stage.
EARLIER_ONECCL = {"CCL_PROCESS_LAUNCHER": "pmix", "CCL_ATL_TRANSPORT": "mpi", "CCL_KVS_MODE": "mpi"}

_NAMES = ("aurora", "sunspot", "polaris", "perlmutter", "frontier")
_MTBF = duration("3y")
_ADDED_HEARTBEAT_LIMIT = "60s"
_ADDED_VARIABLES = {
    "GLOO_SOCKET_IFNAME": "hsn0",
    "NCCL_SOCKET_IFNAME": "hsn",
    "FI_CXI_RDZV_PROTO": "alt_read",
    "MIOPEN_USER_DB_PATH": "/tmp/miopen-cache",
    "MIOPEN_CUSTOM_CACHE_DIR": "/tmp/miopen-cache",
}
_ADDED_ITEMS = {"directives": "--network=disable_rdzv_get", "modules": "rccl-net-plugin"}
_NEW_BINDINGS = (
    "list:24-31,56-63:16-23,48-55:8-15,40-47:0-7,32-39",
    "mask_cpu:0xfe000000000000,0xfe00000000000000,0xfe0000,0xfe000000,0xfe,0xfe00,0xfe00000000,0xfe0000000000",
)


def is_doe_site(site: Site) -> bool:
    """Whether it is, or extends, one that earlier releases had."""
    if site.name in _NAMES or (site.node_mtbf and "exclude_for" in site.defaults):
        return True
    # A site file that extends one may have taken out either setting.
    return site.needs_account and (site.node_mtbf == _MTBF or site.defaults.get("exclude_for") == "7d")


def earlier_site_warning(site: Site, predates: Collection[str]) -> str | None:
    if site.name not in _NAMES or "site" not in predates:
        return None
    return (
        f"An earlier release froze the settings of {site.name}. `campaign run FILE --update` takes today's "
        "network, CPU binding and heartbeat limit, and keeps all checkpoints."
    )


def as_earlier_site(new: Site, was: Site) -> Site:
    """`new` without what its built-in site has gained since a release froze `was`. Other changes stay."""
    if new.name != was.name or not is_doe_site(was):
        return new
    env = {
        name: value
        for name, value in new.env.items()
        if name in was.env or _ADDED_VARIABLES.get(name) != value
    }
    removed = {name: value for name, value in EARLIER_ONECCL.items() if was.env.get(name) == value}
    changes: dict[str, Any] = {"env": removed | env}
    for key, item in _ADDED_ITEMS.items():
        items = list(getattr(new, key))
        if items.count(item) > getattr(was, key).count(item):
            items.remove(item)
        changes[key] = tuple(items)
    if new.cpu_bind in _NEW_BINDINGS and was.cpu_bind in (None, "depth"):
        changes["cpu_bind"] = was.cpu_bind
    watchdog = dict(_watchdog_defaults(new))
    if watchdog.get("node") == _ADDED_HEARTBEAT_LIMIT and "node" not in _watchdog_defaults(was):
        del watchdog["node"]
        changes["defaults"] = new.defaults | {"watchdog": watchdog}
        if not watchdog and "watchdog" not in was.defaults:
            del changes["defaults"]["watchdog"]
    return new.model_copy(update=changes)


def _watchdog_defaults(site: Site) -> dict[str, Any]:
    watchdog = site.defaults.get("watchdog")
    return watchdog if isinstance(watchdog, dict) else {}
