"""Whole campaigns whose ranks really abort or are killed."""

import pytest

ABORTS = """
import ctypes, os, resource, sys, time
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
if os.environ["CAMPAIGN_ATTEMPT"] == "1":
    if os.environ["RANK"] == sys.argv[1]:
        if sys.argv[2] == "assertion":
            ctypes.CDLL(None).__assert_fail(b"slot < size", b"index.cc", 88, b"find")
        os.abort()
    time.sleep(300)
"""


def first_attempt(project, command, **stage):
    (project.folder / "aborts.py").write_text(ABORTS)
    project.write({"train": {"command": command, "nodes": 2, "spares": 1, **stage}})
    return project.run()["stages"]["train"]["attempts"][0]


@pytest.mark.slow
@pytest.mark.torch
def test_the_rank_in_torchruns_summary_names_the_host(project):
    attempt = first_attempt(project, "torchrun aborts.py 3 silent", launch="nodes", ranks_per_node=2)
    assert attempt["blame"] == ["node2"]


@pytest.mark.parametrize(
    ("how", "scope", "blame"), [("assertion", "software", []), ("silent", "hardware", ["node2"])]
)
def test_only_an_abort_with_no_message_is_a_strike(project, how, scope, blame):
    attempt = first_attempt(project, f"python aborts.py 1 {how}")
    assert (attempt["scope"], attempt["blame"]) == (scope, blame)


QUOTES = """
import os, signal
if os.environ["CAMPAIGN_ATTEMPT"] == "1":
    print("step: 1 loss: 3.0")
    print("Sample: 'How do I fix CUDA error: uncorrectable ECC error encountered?' -> 'Reset the GPU.'")
    print("Sample completion:\\nRuntimeError: CUDA error: uncorrectable ECC error encountered\", flush=True)
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_samples_that_quote_a_device_error_exclude_no_host_when_the_rank_is_killed(project):
    (project.folder / "quotes.py").write_text(QUOTES)
    project.write({"train": {"command": "python quotes.py", "spares": 1}})
    status = project.run()
    assert "SIGKILL" in status["stages"]["train"]["attempts"][0]["reason"]
    assert status["excluded"] == []
