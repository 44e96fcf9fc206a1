"""Commands log to stderr at the level that CAMPAIGN_LOG_LEVEL names."""

import os
import subprocess
import sys

import pytest


@pytest.mark.parametrize("level", ["", "debug"])
def test_the_debug_level_shows_where_a_command_failed(tmp_path, level):
    command = [sys.executable, "-m", "campaign", "status", "--json"]
    env = os.environ | {"CAMPAIGN_LOG_LEVEL": level}
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 2
    assert ("DEBUG campaign.cli.main" in done.stderr) == ("Traceback" in done.stderr) == (level == "debug")
    assert done.stdout.startswith('{\n "error": "there is no campaign')
