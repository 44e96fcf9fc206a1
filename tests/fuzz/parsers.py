"""Each parser that we wrote, as a function of text that may raise only CampaignError, with real samples."""

import contextlib
import socket
import tempfile
from pathlib import Path

from campaign.base.durations import parse_duration
from campaign.journal.curves import read_curve
from campaign.journal.layout import RunDir
from campaign.journal.state import State
from campaign.logs.progress import ProgressReader
from campaign.logs.reader import LogReader
from campaign.node.command import NotWarm, check_shape
from campaign.node.wire import encode
from campaign.spec.hostfile import read_hosts
from campaign.supervisor.heartbeat_server import HeartbeatServer
from campaign.supervisor.shell_command import ShellCommand, ends_as_its_trainer
from campaign_providers.pbs import replies as pbs
from campaign_providers.slurm import replies as slurm
from tests.diagnosis.test_cases import CASES
from tests.providers.recorded import RECORDED

ODD = [
    "9" * 5000,
    "1e999",
    "NaN",
    "null",
    "true",
    "-1",
    "[" * 3000,
    "{}",
    "[]",
    '""',
    "²",
    "٣",
    "\0",
    "\udcff",
]
ODD += ["", " ", "\n", "\t", "\r", '"', "\\", ",", ":", "|", "-", ".", "[", "]", "\x1b["]


def mangle(text, chance):
    for _ in range(chance.randint(1, 3)):
        start = chance.randrange(len(text) + 1)
        end = start + chance.choice((0, 1, 1, 2, 4, 30))
        text = (
            text[:start] + chance.choice([*ODD, text[start:end] * 3, chr(chance.randrange(128))]) + text[end:]
        )
    return text


def _bytes(text):
    return text.encode(errors="surrogateescape")


@contextlib.contextmanager
def _file(text):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "given.jsonl").write_bytes(_bytes(text))
        yield Path(folder, "given.jsonl")


def log(text):
    reader = LogReader(["n1", "n2"], 2)
    reader.feed(_bytes(text))
    assert set(reader.diagnose(1).blame) <= {"n1", "n2"}
    ProgressReader(lambda step, values: None).feed(_bytes(text))


def qstat(text):
    for job in pbs.parse_jobs(text).values():
        pbs.job_info("1", job)
        pbs.deadline(job, 1_790_000_000)
    pbs.gone(text)
    pbs.parse_hosts(text)


def squeue(text):
    slurm.parse_jobs(text)
    slurm.affordable_exclusions(text, None, 1, ["n1"])


def journal(text):
    with _file(text) as path:
        directory = RunDir(path.parent)
        directory.journal = path.parent
        State(directory)


def curve(text):
    with _file(text) as path:
        read_curve(path)


def hosts(text):
    with _file(text) as path:
        read_hosts(path)


def command(text):
    ends_as_its_trainer(text)
    shell = ShellCommand(["bash", "-c", text])
    assert text in shell.argv[2]
    shell.wrapper()
    shell.may_go_on_after("a")
    with contextlib.suppress(NotWarm):
        check_shape(["bash", "-c", text])


def beats(text):
    """Whatever one agent sends, the server goes on to serve the next."""
    with contextlib.closing(HeartbeatServer(["a"], "key", "127.0.0.1")) as server:
        server.begin_attempt("m")
        for said in (_bytes(text), b""):
            with socket.create_connection(("127.0.0.1", server.port), timeout=60) as agent:
                agent.sendall(encode({"host": "a", "key": "key"}))
                assert agent.recv(1)
                with contextlib.suppress(OSError):  # the server may hang up first
                    agent.sendall(said)
                    agent.shutdown(socket.SHUT_WR)
                    while agent.recv(1 << 16):
                        continue


def _events(*events):
    common = {"format": 1, "time": 1.5, "stage": "a", "generation": 1, "order": 0, "link": 1, "job": "7"}
    return "".join(encode({"n": n, **common, **event}).decode() for n, event in enumerate(events, 1))


JOURNAL = _events(
    {
        "event": "attempt-started",
        "attempt": 1,
        "revision": 1,
        "hosts": ["n1"],
        "spares": [],
        "unheard": 0,
        "resumed_from": 5,
    },
    {"event": "checkpoint", "step": 10, "path": "step-10"},
    {"event": "drill", "index": 0, "host": "n1"},
    {"event": "rollback", "to_step": 5, "replay": True},
    {"event": "replay-passed", "host": "n1"},
)
BEATS = b"".join(
    encode({"mark": "m", **message})
    for message in (
        {"is": "beat", "collectives": 120, "counting": 12, "waited": 0.25},
        {"is": "exit", "rank": 3, "status": -9, "stderr": "Killed"},
        {"is": "remark", "rank": 3, "complained": True},
        {"is": "reply", "id": 0, "value": []},
    )
).decode()

PARSERS = {
    log: [case["log"] for case in CASES],
    qstat: [record["stdout"] + record["stderr"] for record in RECORDED.values()],
    squeue: [
        "7|PENDING|0|0|Dependency|a\n8|FAILED|256|0|NonZeroExitCode|b\n",
        "n1|main*|idle\nn2|main*|down*\n",
    ],
    journal: [JOURNAL],
    curve: ["# format 1\ntime,step,loss,grad_norm\n1.5,10,2.5,\n2.5,11,nan,0.5\n"],
    parse_duration: ["1-00:00:00", "1h30m", "6 hours and 5 minutes", "PT1.5H", "1e3"],
    hosts: ["n[01-04,07] # spare\nn9:4\nn10.site.gov slots=4\n"],
    command: ['A="b c" exec python -u -X dev -m a \'b\' \\\n --c "$D" 2>&1 # e'],
    beats: [BEATS],
}
