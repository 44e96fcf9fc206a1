import os

import pytest

from campaign.node.command import PythonCall
from campaign.spec.sites import resolve_site
from campaign.spec.stage import Stage
from campaign.supervisor.node_preparer import why_cold


def reason(command="python train.py", site="slurm", env=(), platform="linux", **keys):
    stage = Stage(name="train", site=resolve_site(site, os.curdir), command=command, **keys)
    return why_cold(stage, ("bash", "-c", command), dict(env), platform)


@pytest.mark.parametrize(
    "case",
    [
        {},
        {"command": 'A=1 exec python3.12 -u -m pkg.train --out "$OUT" \\\n  --lr 1 # why'},
        {"command": '"$PYTHON" train.py "a; b"'},
        {"site": "pbs", "mpi": False},
        {"launch": "once"},
    ],
)
def test_a_plain_call_of_python_can_be(case):
    assert reason(**case) is None


@pytest.mark.parametrize(
    ("case", "why"),
    [
        ({"command": "torchrun train.py"}, "calls torchrun"),
        ({"command": "cd src && python train.py"}, "more than one plain call"),
        ({"command": "python train.py | tee log"}, "more than one plain call"),
        ({"command": "python a.py\npython b.py"}, "more than one plain call"),
        ({"command": 'python train.py "$(touch twice)"'}, "more than one plain call"),
        ({"launch": "nodes"}, "starts its own ranks"),
        ({"site": "aurora"}, "MPI"),
        ({"site": "pbs"}, "mpi: false"),
        ({"mpi": False, "env": {"CCL_PROCESS_LAUNCHER": "pmix"}}, "PMIx"),
        ({"platform": "darwin"}, "only on Linux"),
    ],
)
def test_anything_else_starts_cold(case, why):
    assert why in reason(**case)


def test_bash_expands_the_words_and_a_value_stays_text(tmp_path):
    env = {"PATH": os.environ["PATH"], "VALUE": "a b; $(touch ran)\n'"}
    (tmp_path / "python").touch(0o755)
    command = 'X="$VALUE" ./python -uW ignore -m train "$VALUE" ${NONE:+--resume} ""'
    call = PythonCall.of(("bash", "-c", command), env, str(tmp_path))
    assert (call.options, call.is_module, call.target) == (["-u", "-W", "ignore"], True, "train")
    assert (call.arguments, call.env["X"]) == ([env["VALUE"], ""], env["VALUE"])
    assert not (tmp_path / "ran").exists()
