"""A `python` for a stage's command under which torch misbehaves on chosen hosts."""

import sys

_WRAPPER = """#!{python}
import os, runpy, sys, time
faults = {faults!r}
mine = faults.get(os.environ.get("CAMPAIGN_HOST"), "") if "own_program" in sys.argv[1] else ""
if "no torch" in mine:
    sys.modules["torch"] = None
elif "hang" in mine:
    time.sleep(1000)
elif mine and ("pair" in sys.argv[2] or os.environ["CAMPAIGN_ATTEMPT"] in ("2", "3")):
    import torch
    if "wrong product" in mine:
        matmul = torch.matmul
        def flip(left, right):
            product = matmul(left, right)
            product[5, 7] += 1
            return product
        torch.matmul = flip
    if "paced product" in mine:
        matmul = torch.matmul
        def paced(left, right):
            time.sleep(0.1)
            return matmul(left, right)
        torch.matmul = paced
    if "abort" in mine:
        def abort(*_):
            print("Attempting to use an MPI routine before initializing MPICH", file=sys.stderr, flush=True)
            os.abort()
        torch.distributed.all_reduce = abort
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def spoilt_python(folder, **faults):
    """`faults` gives each host's, as words."""
    path = folder / "spoilt" / "python"
    path.parent.mkdir()
    path.write_text(_WRAPPER.format(python=sys.executable, faults=faults))
    path.chmod(0o755)
    return path
