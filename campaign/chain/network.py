"""The variables that tell a stage's collectives which network to use, and how to start."""

import functools
import logging
import os
import socket

from campaign.spec.oneccl import oneccl_variables
from campaign.spec.stage import Stage

_GLOO = "GLOO_SOCKET_IFNAME"
_SLINGSHOT = "hsn0"

log = logging.getLogger(__name__)


def network_variables(stage: Stage, earlier_site: bool = False) -> dict[str, str]:
    """What to lay over the job's environment and the stage's `env`."""
    env = oneccl_variables(stage, os.environ, earlier_site)
    if stage.site.env.get(_GLOO) == _SLINGSHOT == stage.env.get(_GLOO, _SLINGSHOT) and _lacks_slingshot():
        env[_GLOO] = ""  # which torch takes for not set
    return env


@functools.cache
def _lacks_slingshot() -> bool:
    """The DOE sites name this interface on an inference, and gloo fails on one that is not there."""
    if any(name == _SLINGSHOT for _, name in socket.if_nameindex()):
        return False
    log.warning("This node has no interface %s, so gloo uses the address of its host name.", _SLINGSHOT)
    return True
