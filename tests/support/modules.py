"""A site's modules under the real Tcl Environment Modules or the real Lmod, and shells that use them."""

import os
import subprocess
import sys

from tests.support.cluster import require

SYSTEMS = {"tcl": "/usr/share/modules/init/bash", "lmod": "/usr/share/lmod/lmod/init/bash"}


def program(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


class ModuleSite:
    def __init__(self, root, system):
        require(os.path.exists(SYSTEMS[system]), f"{SYSTEMS[system]} is missing; .ci/run installs it")
        self.root, self.files = root, root / "modulefiles"
        self.login = f". {SYSTEMS[system]}; export MODULEPATH={self.files}"

    def add(self, module, *lines):
        """Its `python`, and a program named after it, print its full name."""
        name, prefix = module.partition("/")[0], self.root / "soft" / module
        for command in ("python", "python3", name):
            program(prefix / "bin" / command, f"echo {module}")
        (self.files / name).mkdir(parents=True, exist_ok=True)
        paths = [f"prepend-path PATH {prefix}/bin", f"prepend-path LD_LIBRARY_PATH {prefix}/lib"]
        (self.files / module).write_text("\n".join(["#%Module", f"conflict {name}", *paths, *lines, ""]))
        return prefix

    def remove(self, module):
        (self.files / module).unlink()

    def environment(self, lines="true", base=None):
        """Of a login shell that has run these lines."""
        shell = ["bash", "-c", f"{self.login}; {lines} >&2 && env -0"]
        dump = subprocess.run(shell, env=base, check=True, stdout=subprocess.PIPE).stdout
        return dict(entry.split("=", 1) for entry in os.fsdecode(dump).split("\0") if entry)


def python_environment(prefix, kind="venv"):
    """One that has the files by which it is known. Returns the lines that activate it."""
    if kind == "venv":
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", prefix], check=True)
        return f". {prefix}/bin/activate"
    (prefix / "conda-meta").mkdir(parents=True)
    program(prefix / "bin/python", "true")
    program(prefix / "etc/conda/activate.d/library.sh", "export FROM_ACTIVATION=yes")
    return f"export CONDA_PREFIX={prefix} PATH={prefix}/bin:$PATH FROM_ACTIVATION=yes"
