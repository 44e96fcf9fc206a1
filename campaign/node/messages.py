"""The types of what the supervisor, the agents, the shims and the hook send each other.

Node code imports this only for the type checker, since `typing` is slow to import. A running job may
start shims and agents of a later release, so keys are only ever added, and never renamed. The key `mark`
holds an attempt's id.
"""

from __future__ import annotations

from typing import Literal, Optional, TypedDict, Union

from campaign.node.hook.collectives import DeviceState
from campaign.node.hook.stacks import Blocker
from campaign.node.launch_files import CachePlan
from campaign.node.trainer.protocol import FailureOrder, TrainerReport

# From the supervisor to an agent. The agent replies to those that arrive with an `id`.


class BeatAnswer(TypedDict):
    do: Literal["note"]
    mark: str  # of the attempt that runs now, or empty
    vouched: bool  # the supervisor's main thread has just confirmed the lease


class SignalRequest(TypedDict):
    do: Literal["warn"]
    mark: str
    signal: str


class DrillRequest(TypedDict):
    do: Literal["drill"]
    mark: str
    fault: str


class _RanksRequest(TypedDict):
    do: Literal["dump", "measure", "inspect", "kill"]
    mark: str


class RanksRequest(_RanksRequest, total=False):
    """Dump the ranks' stacks, begin to measure their work, describe them, or kill them."""

    details: bool  # with `inspect`: add `RankDetails`, which the first release's supervisor would refuse
    recorder: bool  # with `measure`: the attempt is being ended, so have the ranks read the flight recorder


class OrdersRequest(TypedDict):
    """To be passed on to the trainer's ranks."""

    do: Literal["orders"]
    mark: str
    orders: dict[str, FailureOrder]  # by rank, or under "all"


class NodeRequest(TypedDict):
    """Leave, count the devices, find a free port, or drop what is kept between attempts."""

    do: Literal["quit", "devices", "port", "release"]


class ProbeRequest(TypedDict):
    do: Literal["probe"]
    paths: list[str]
    devices: int
    argv: list[str] | None
    cwd: str
    env: dict[str, str]


class PrepareRequest(TypedDict):
    do: Literal["prepare"]
    plan: CachePlan


class HashRequest(TypedDict):
    do: Literal["hash"]
    parts: list[tuple[str, int, int]]  # each a path, a start and a length


class DropRequest(TypedDict):
    do: Literal["drop"]
    before: int  # the snapshots of the attempts before this one


AgentRequest = Union[
    DropRequest,
    BeatAnswer,
    SignalRequest,
    DrillRequest,
    RanksRequest,
    OrdersRequest,
    NodeRequest,
    ProbeRequest,
    PrepareRequest,
    HashRequest,
]

# The values of replies.


class _ProbeFailure(TypedDict):
    kind: str  # a value of `ProbeFaultKind`
    why: str


class ProbeFailure(_ProbeFailure, total=False):
    status: int  # of the stage's own probe


class PrepareAnswer(TypedDict, total=False):
    busy: bool  # ask again; comes alone
    not_unpacked: str | None  # why the node has no copy of its own
    lost: str | None  # why the warm parent had to be started again
    refusal: str | None  # why ranks can never be forked


class RankDetails(TypedDict, total=False):
    still: float | None
    blocker: Blocker | None
    device: DeviceState | None
    holds_gil: bool
    works: bool
    each: dict[str, dict[str, int]]  # of merged ranks that are not waiting: every rank's own `groups`


class RankRow(RankDetails):
    """The fields of `policy.hang_attribution.RankState`."""

    rank: str
    groups: dict[str, int]
    gone: bool
    stale: bool
    waiting: bool
    busy: bool
    awaits: float | None
    stack: list[str]
    size: int


# From the processes of an attempt to their node's agent. The first message carries the attempt's key.

ShimHello = TypedDict(
    "ShimHello", {"is": Literal["shim"], "key": str, "mark": str, "pid": int, "rank": int, "next_lease": str}
)
_PythonHello = TypedDict(
    "_PythonHello", {"is": Literal["python"], "key": str, "mark": str, "pid": int, "stack_signal": int}
)


class MainScriptState(TypedDict):
    rank: int  # of the shim above it
    program: str  # the name of its script or module
    exiting: bool  # the script has ended well, and the interpreter is shutting down


class PythonHello(_PythonHello, total=False):
    main: MainScriptState  # not from a launcher, or from a process that a trainer started


# This is alone on its connection. An agent of the first release takes it for a `PythonHello`.
ExitingHello = TypedDict(
    "ExitingHello",
    {
        "is": Literal["exiting"],
        "key": str,
        "mark": str,
        "pid": int,
        "stack_signal": int,
        "main": MainScriptState,
    },
)
# After this, the connection carries the reports of `trainer/protocol.py`.
_TrainerHello = TypedDict("_TrainerHello", {"is": Literal["trainer"], "key": str, "mark": str})


class TrainerHello(_TrainerHello, total=False):
    orders_for: int  # a rank; the connection then carries the job's orders to it


LocalHello = Union[ShimHello, PythonHello, ExitingHello, TrainerHello]


class PythonReport(TypedDict, total=False):
    """What the hook tells of its process, once a second."""

    groups: dict[str, int]  # collectives enqueued in each process group
    waiting: bool  # in a collective
    waited: float  # the share of the last second in which it was
    stack: list[str]
    rank: str | None
    still: float  # seconds for which neither the stack nor a counter has moved
    blocker: Blocker | None  # what the stack is blocked on
    device: DeviceState


class ShimNotice(TypedDict, total=False):
    """Travels with `"is": "remark"`."""

    forked: int | None  # the pid of the rank that a warm parent made; None while the shim waits for it
    cold: str  # why the rank could not be forked
    lasting: bool  # with `cold`: nor can the next
    complained: bool  # the rank has printed a traceback


class HiddenStatus(TypedDict):
    """A program's failure that the command's own exit status does not show."""

    program: str
    status: int | None  # negative for a signal; None if it was killed, by an unknown signal


class _ShimExit(TypedDict):
    status: int  # negative for a signal
    stderr: str  # its tail, if the rank failed


class ShimExit(_ShimExit, total=False):
    host: str
    rank: int
    hidden: HiddenStatus


# From an agent to the supervisor.


class AgentHello(TypedDict):
    host: str
    key: str


_BeatMessage = TypedDict(
    "_BeatMessage",
    {"is": Literal["beat"], "mark": str, "collectives": int, "counting": int, "waited": Optional[float]},
)
_ExitMessage = TypedDict(
    "_ExitMessage",
    {"is": Literal["exit"], "mark": str, "host": str, "rank": int, "status": int, "stderr": str},
)
_NoticeMessage = TypedDict("_NoticeMessage", {"is": Literal["remark"], "mark": str, "rank": int})


class BeatMessage(_BeatMessage, total=False):
    exiting: dict[str, str]  # the running ranks that are on their way out, each with its program
    signalled: bool  # the agent has had SIGTERM since its last beat


class ExitMessage(_ExitMessage, total=False):
    hidden: HiddenStatus
    exiting: str  # the program of a rank that was on its way out when it ended


class NoticeMessage(_NoticeMessage, ShimNotice):
    pass


StartedMessage = TypedDict("StartedMessage", {"is": Literal["started"], "mark": str})
TrainerMessage = TypedDict("TrainerMessage", {"is": Literal["trainer"], "mark": str, "report": TrainerReport})
ReplyMessage = TypedDict("ReplyMessage", {"is": Literal["reply"], "id": int, "value": object})
NoReplyMessage = TypedDict("NoReplyMessage", {"is": Literal["failed"], "mark": str, "id": int, "why": str})

AgentMessage = Union[
    BeatMessage,
    ExitMessage,
    NoticeMessage,
    StartedMessage,
    TrainerMessage,
    ReplyMessage,
    NoReplyMessage,
]
