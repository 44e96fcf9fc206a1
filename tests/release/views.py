"""What is read from a run directory, both by the release when it is recorded and by the tests."""

import json
import subprocess
import sys
from pathlib import Path

from tests.release.archive import blank

VIEWS = (
    "status",
    "artifacts list",
    "artifacts verify",
    "artifacts lineage train@40",
    "artifacts lineage pretrain@4",
    "artifacts lineage score@30.result",
    "hosts",
    "explain train",
    "explain train --attempt 1",
    "report",
)


def call(commands, folder, python=sys.executable):
    """The exit code and output of each command line. They share one interpreter, which saves seconds."""
    script = Path(__file__).with_name("call.py")
    done = subprocess.run(
        [python, "-P", script, json.dumps(commands)], cwd=folder, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def read_views(folder, values, python=sys.executable, views=VIEWS):
    answers = call([f"{view} --json" for view in views], folder, python)
    return {
        view: {"code": code, "json": json.loads(blank(output, values))}
        for view, (code, output) in zip(views, answers, strict=True)
    }
