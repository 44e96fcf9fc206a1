"""Each case of `engine_cases.py`."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.trainers.faults import OFFLINE

pytestmark = [pytest.mark.trainers, pytest.mark.xdist_group("engine-cases")]

CASES = Path(__file__).with_name("engine_cases.py")


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cases")
    done = subprocess.run(
        [sys.executable, CASES, folder], env=os.environ | OFFLINE, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return folder


@pytest.mark.parametrize("case", re.findall(r"^def case_(\w+)", CASES.read_text(), re.MULTILINE))
def test_case(results, case):
    error = results / f"case_{case}" / "error"
    assert not error.exists(), error.read_text()
    assert error.with_name("status").read_text() == "0"
