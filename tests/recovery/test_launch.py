"""`campaign launch` and `campaign explain LOG`."""

import contextlib
import signal
import subprocess

import psutil
import pytest

from campaign.base.errors import BadInput
from campaign.job.launch import LaunchOptions, shape
from campaign.spec.hostfile import read_hosts
from tests.support.campaigns import CAMPAIGN


def test_it_runs_once_and_exits_as_the_command_did(project):
    done = project.cli("launch", "-n", "4", "-ppn", "2", "bash", "-c", 'echo "$CAMPAIGN_HOST $RANK"')
    assert sorted(done.stdout.splitlines()) == ["node1 0", "node1 1", "node2 2", "node2 3"]
    assert project.cli("launch", "--", "bash", "-c", "echo once; exit 7", code=7).stdout == "once\n"
    assert (
        project.cli("launch", "--retries", "3", "--", "bash", "-c", "echo x; exit 7", code=7).stdout
        == "x\n" * 4
    )


def test_a_hardware_error_is_retried_in_place_and_no_successor_is_promised(project):
    failing = "echo x; echo RuntimeError: CUDA error: uncorrectable ECC error encountered >&2; exit 3"
    done = project.cli("launch", "--retries", "2", "--", "bash", "-c", failing, code=3)
    assert done.stdout.splitlines().count("x") == 3
    assert "successor" not in done.stderr
    cancelled = "echo '*** JOB 5 ON node1 CANCELLED AT 2031 DUE TO PREEMPTION ***'; exit 3"
    assert "successor" not in project.cli("launch", "--", "bash", "-c", cancelled, code=3).stderr


def test_a_death_is_told_on_a_line_of_its_own_after_a_progress_bar(project):
    done = project.cli("launch", "--", "bash", "-c", "printf '3/9 [1.2it/s]' >&2; kill -9 $$", code=None)
    assert "node1: rank 0 died from signal 9" in (done.stdout + done.stderr).splitlines()


def test_the_watchdog_ends_it_with_124(project):
    assert "no output" in project.cli("launch", "--timeout", "1", "--", "sleep", "600", code=124).stderr
    project.wait(lambda: not project.processes(), "every process to leave")


def test_auto_retry_swaps_in_a_spare_from_the_host_file(project):
    (project.folder / "hosts").write_text("a1\na2\na3\n")
    flags = [
        "--auto-retry",
        "--nhosts",
        "2",
        "--hostfile",
        "hosts",
        "--spare-nodes",
        "auto",
        "--dir",
        "state",
    ]
    project.cli(
        "launch", *flags, "--", "python", "toy.py", "--pace", "0.05", "--fault", "abort:8:host=a2:attempt=any"
    )
    assert sorted(row["host"] for row in project.trace("end", attempt="2")) == ["a1", "a3"]
    assert project.json("explain", "launch", "--dir", "state")["blame"] == ["a2"]


@pytest.mark.parametrize(
    ("given", "available", "usual", "expected"),
    [
        ({}, 10, 12, (10, 12, 0)),
        ({"ranks": 96}, 10, 12, (8, 12, 2)),
        ({"spares": 2}, 10, 12, (8, 12, 2)),
        ({"nodes": 4, "spares": 1}, 10, 1, (4, 1, 1)),
        ({"ranks": 8}, 4, 1, (4, 2, 0)),
        ({"ranks": 3}, None, 1, (1, 3, 0)),
    ],
)
def test_sizes_are_worked_out(given, available, usual, expected):
    assert shape(LaunchOptions(auto_retry=True, **given), available, usual) == expected


@pytest.mark.parametrize("given", [{"ranks": 5, "per_node": 2}, {"nodes": 4, "spares": 1}, {"ranks": 0}])
def test_impossible_sizes_are_refused(given):
    with pytest.raises(BadInput):
        shape(LaunchOptions(**given), 4, 1)


@pytest.mark.parametrize(
    "text",
    [
        "n1\nn2\n",
        "\ufeffn1\r\n\r\nn1\r\nn2",
        "n1:4\nn2:4 # gpus",
        "n1 slots=4\nn2 slots=4",
        "host\nn[1-2]",
        "n1, n2",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le"])
def test_host_files_as_people_write_them(tmp_path, text, encoding):
    (tmp_path / "hosts").write_bytes(text.encode(encoding))
    assert read_hosts(tmp_path / "hosts") == ["n1", "n2"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_explain_reads_any_log(project, encoding):
    (project.folder / "hosts").write_text("a\nb\n")
    line = "[rank3]: RuntimeError: CUDA error: uncorrectable ECC error encountered"
    (project.folder / "old.log").write_text(f"step=1 loss=2\n{line}\n", encoding=encoding)
    found = project.json(
        "explain", "old.log", "--exit-code", "1", "--hostfile", "hosts", "--ranks-per-node", "2"
    )
    assert (found["scope"], found["blame"], found["evidence"][0]) == ("hardware", ["b"], line)


@pytest.mark.parametrize(("prefix", "code"), [(["nohup"], 0), (["env", "--default-signal=HUP"], 129)])
def test_a_hang_up_ends_it_unless_it_runs_under_nohup(project, prefix, code):
    command = "touch began; until [ -e hung-up ]; do sleep 0.1; done; sleep 2"
    launch = [*prefix, *CAMPAIGN, "launch", "--", "bash", "-c", command]
    with subprocess.Popen(launch, stdout=subprocess.DEVNULL, start_new_session=True) as process:
        project.wait((project.folder / "began").exists, "the command to begin")
        for each in [process, *project.processes()] if code == 0 else [process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.send_signal(signal.SIGHUP)
        if code == 0:
            (project.folder / "hung-up").touch()
        assert process.wait() == code
