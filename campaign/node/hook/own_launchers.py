"""Lets programs that start their own ranks do so, although the shim has set `RANK` and its kin.

torchrun, `accelerate launch` and `deepspeed` need nothing, as they overwrite those variables for their ranks.
The `trl` command and Lightning take them to mean that a launcher has run already. So they are removed in just
those processes, and every other program of the command still reads them.

Like the hook that calls it, this imports nothing of ours.
"""

from __future__ import annotations

import importlib.util
import os
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

RANK_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")

# What `trl` passes on to torchrun or to `accelerate launch`.
_LAUNCHER_OPTION = re.compile(
    r"nproc_per_node|nnodes|node_rank|standalone|rdzv_\w+|master_(addr|port)|num_(processes|machines)"
    r"|machine_rank|main_process_\w+|accelerate_config|config_file|multi_gpu|use_(deepspeed|fsdp)|mixed_precision"
)
_COUNTED_BY = {"nproc_per_node": "LOCAL_WORLD_SIZE", "num_processes": "WORLD_SIZE"}
_LIGHTNING_MODULES = (
    "lightning.fabric.plugins.environments.lightning",
    "lightning_fabric.plugins.environments.lightning",
)


class LauncherConflict(Exception):
    """The stage starts a node's ranks, and the command wants to start them too."""


def prepare(program: str) -> None:
    """Called as Python starts, with the name of its script. It may replace this process."""
    if program == "trl" and _is_trl_training(sys.argv[1:]):
        _prepare_trl()
    elif os.environ.get("LOCAL_WORLD_SIZE") == "1":
        sys.meta_path.insert(0, _LightningFinder())
        for name in sys.modules.keys() & _LIGHTNING_MODULES:  # preloaded
            _let_lightning_launch(sys.modules[name])


def _remove_rank_variables() -> None:
    for name in RANK_VARIABLES:
        os.environ.pop(name, None)


def _is_trl_training(arguments: Sequence[str]) -> bool:
    package = importlib.util.find_spec("trl")
    if not (package and package.origin and arguments) or arguments[0] == "env":
        return False
    return os.path.isfile(os.path.join(os.path.dirname(package.origin), "scripts", f"{arguments[0]}.py"))


def _prepare_trl() -> None:
    """`trl` joins the process group as it parses its options, and so takes the port that its script needs."""
    try:
        call = trl_as_ranks(sys.argv[1:], _trl_config(sys.argv), os.environ)
    except LauncherConflict as error:
        print(f"campaign: {error}", file=sys.stderr, flush=True)
        os._exit(2)
    if call:
        os.execv(sys.executable, [sys.executable, *call])
    if os.environ.get("WORLD_SIZE", "1") != "1":  # one `trl` on each node, whose torchruns have to meet
        for name in os.environ.keys() & {"NNODES", "NODE_RANK", "MASTER_ADDR", "MASTER_PORT"}:
            os.environ.setdefault(f"PET_{name}", os.environ[name])
    _remove_rank_variables()


def _trl_config(arguments: Sequence[str]) -> str:
    """The text of the YAML file that `--config` names. If it is missing, `trl` says so itself."""
    path = dict(zip(arguments, arguments[1:])).get("--config", "")
    if not os.path.isfile(path):
        return ""
    with open(path, errors="replace") as file:
        return file.read()


def trl_as_ranks(arguments: Sequence[str], config: str, env: Mapping[str, str]) -> list[str] | None:
    """Python's arguments that run TRL's script on the stage's ranks. None leaves the launch to `trl`."""
    options = dict(re.findall(r"(?m)^(\w+) *: *([^\s#]*)", config))
    options = {name: value for name, value in options.items() if _LAUNCHER_OPTION.fullmatch(name)}
    script, rest = ["-m", f"trl.scripts.{arguments[0]}"], list(arguments[1:])
    while rest:
        flag, has_value, value = (word := rest.pop(0)).partition("=")
        if flag.startswith("--") and _LAUNCHER_OPTION.fullmatch(name := flag[2:].replace("-", "_")):
            options[name] = rest.pop(0) if name in _COUNTED_BY and not has_value and rest else value
        else:
            script.append(word)
    if env.get("LOCAL_WORLD_SIZE", "1") != "1":
        for name, value in options.items():
            if name not in _COUNTED_BY or value != env.get(_COUNTED_BY[name]):
                raise LauncherConflict(
                    f"`trl` runs once for each of this node's {env['LOCAL_WORLD_SIZE']} ranks, but its "
                    f"option {name} is for starting ranks of its own. Drop it, or set `launch: nodes`."
                )
        return script
    if options:
        return None
    if env.get("PET_NPROC_PER_NODE", "1") != "1" and "TORCHELASTIC_RUN_ID" not in env:  # `launch: nodes`
        return ["-m", "torch.distributed.run", *script]
    return script if env.get("WORLD_SIZE", "1") != "1" else None


class _LightningFinder:
    """Calls `_let_lightning_launch` once Lightning's default cluster environment has been imported."""

    _is_finding = False

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name not in _LIGHTNING_MODULES or self._is_finding:
            return None
        self._is_finding = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_finding = False
        if spec and (execute := getattr(spec.loader, "exec_module", None)):

            def exec_module(module: Any) -> None:
                execute(module)
                _let_lightning_launch(module)

            spec.loader.exec_module = exec_module
        return spec


def _let_lightning_launch(module: Any) -> None:
    """With `LOCAL_RANK` set, Lightning starts no ranks, and waits for those that it lacks."""
    environment: Any = getattr(module, "LightningEnvironment", None)
    if not hasattr(environment, "set_world_size"):
        return
    set_world_size = environment.set_world_size

    def launch_if_short(self: object, size: int) -> None:
        if os.environ.get("LOCAL_WORLD_SIZE") == "1" and size > int(os.environ.get("WORLD_SIZE", size)):
            _remove_rank_variables()
        set_world_size(self, size)

    environment.set_world_size = launch_if_short
