"""Reads from a rank's Python stacks where it is blocked, and for how long it has not moved.

Like the hook that calls it, this imports nothing of ours.
"""

from __future__ import annotations

import dis
import functools
import os
import sys
import threading
from types import CodeType, FrameType
from typing import Literal, NamedTuple, get_args

MOST_FRAMES = 40
SETTLED_SAMPLES = 20  # in a row on one line; a tight loop gets there by chance on its main line at most

# A DTensor's collective has torch's dispatcher on top of these.
_COLLECTIVE_FILES = {
    *("distributed_c10d.py", "rendezvous.py"),
    *("_functional_collectives.py", "_fsdp_collectives.py"),
}
_DISPATCHER_FILES = {"_ops.py", "_compile.py", "eval_frame.py", "external_utils.py"}
# The names of native calls that return only when the device has done all that was enqueued.
_DEVICE_CALLS = {
    *("item", "cpu", "tolist", "float", "synchronize"),
    *("_cuda_synchronize", "_xpu_synchronize", "_accelerator_synchronizeDevice"),
}
_NAME_LOADS = {"LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL", "LOAD_NAME", "LOAD_SUPER_ATTR"}

Blocker = Literal["collective", "device", "backward"]  # the most telling first


class Frame(NamedTuple):
    """A copy, since a real frame would keep its tensors alive."""

    code: CodeType
    line: int
    instruction: int

    @property
    def file(self) -> str:
        return os.path.basename(self.code.co_filename)

    def __str__(self) -> str:
        return f"{self.file}:{self.line} in {self.code.co_name}"


def _copy(frame: FrameType | None) -> list[Frame]:
    stack: list[Frame] = []
    while frame and len(stack) < MOST_FRAMES:
        stack.append(Frame(frame.f_code, frame.f_lineno, frame.f_lasti))
        frame = frame.f_back
    return stack


@functools.lru_cache(maxsize=256)
def _native_blocker(code: CodeType, instruction: int) -> Blocker | None:
    """What the call that a frame is making waits for, by the names in it, such as `loss` and `item`.

    Bytecode is read and not source, which lies on a file system that may hang.
    """
    names: list[str] = []
    for step in dis.get_instructions(code):
        if step.offset >= instruction:
            break
        if step.opname.startswith(("CALL", "STORE", "POP")):
            names.clear()
        elif step.opname in _NAME_LOADS:
            names.append(step.argval)
    if not step.opname.startswith(("CALL", "PRECALL")):
        return None
    waits_for_handle = not step.arg and names[-1:] == ["wait"] and "os" not in names
    if waits_for_handle or "wait_tensor" in names:  # of a collective, a send or a receive
        return "collective"
    return None if _DEVICE_CALLS.isdisjoint(names) else "device"


def _is_in_backward(stack: list[Frame]) -> bool:
    return bool(stack) and stack[0].code.co_name == "_engine_run_backward"


def _blocker(stack: list[Frame], read_call: bool, has_groups: bool) -> Blocker | None:
    caller = next((frame for frame in stack if frame.file not in _DISPATCHER_FILES), None)
    if caller and caller.file in _COLLECTIVE_FILES:
        return "collective"
    if _is_in_backward(stack):
        return "backward"
    found = _native_blocker(caller.code, caller.instruction) if caller and read_call else None
    return found if has_groups or found != "collective" else None


def _waits_for_thread(stack: list[Frame]) -> bool:
    return bool(stack) and stack[0].file == "threading.py"


def _writes_checkpoint(name: str, stack: list[Frame]) -> bool:
    """Such a thread has collectives of its own, which training does not wait for."""
    folder = os.path.join("distributed", "checkpoint", "")
    return name.startswith("checkpoint") or any(folder in frame.code.co_filename for frame in stack)


def _is_same_loop(one: tuple[CodeType, ...], other: tuple[CodeType, ...]) -> bool:
    """Whether two chains of calls are the same, but for one more call at the end, as to a helper."""
    shorter, longer = sorted((one, other), key=len)
    return shorter in (longer, longer[1:])


class _Motion:
    """Tells when one thread has moved: to other functions, or from a line on which it had settled to another.

    A loop within one function and one helper does not move, so a rank that spins in Python stands still.
    """

    def __init__(self) -> None:
        self._calls: tuple[CodeType, ...] | None = None
        self._lines: tuple[int, ...] = ()
        self._samples = 0  # in a row on those lines
        self._settled: tuple[int, ...] | None = None

    def has_moved(self, stack: list[Frame]) -> bool:
        calls, lines = tuple(frame.code for frame in stack), tuple(frame.line for frame in stack)
        if self._calls is None or not _is_same_loop(calls, self._calls):
            self._calls, self._lines, self._samples, self._settled = calls, lines, 1, None
            return True
        self._calls = max(self._calls, calls, key=len)
        self._lines, self._samples = lines, self._samples + 1 if lines == self._lines else 1
        if self._samples < SETTLED_SAMPLES:
            return False
        before, self._settled = self._settled, lines
        return before not in (None, lines)


class StackSample(NamedTuple):
    frames: list[str]  # innermost first: the main thread's, and then those of threads that it waits for
    blocker: Blocker | None
    handed_over: bool  # the main thread waits for another, as in a device's backward pass
    still: float  # seconds since the stacks last moved


class StackSampler:
    """Follows the main thread and, while that only waits for other threads, those too."""

    def __init__(self) -> None:
        self._motions: dict[int, _Motion] = {}
        self._moved_at = 0.0

    def restart(self, now: float) -> None:
        """The rank has made progress, wherever its stack is."""
        self._moved_at = now

    def sample(self, now: float, has_groups: bool) -> StackSample:
        main, others = _copy_stacks()
        stacks = {0: main, **others}
        blockers = {_blocker(stack, now > self._moved_at, has_groups) for stack in stacks.values()}
        if _is_in_backward(main):  # autograd's threads are native; loggers and loaders say nothing of it
            started = {thread.ident for thread in threading.enumerate() if not _is_native(thread)}
            stacks = {ident: stack for ident, stack in stacks.items() if ident not in started}
        self._motions = {ident: self._motions.get(ident) or _Motion() for ident in stacks}
        for ident, stack in stacks.items():
            if self._motions[ident].has_moved(stack):
                self._moved_at = now
        shown = [stack for stack in stacks.values() if stack is main or not _waits_for_thread(stack)]
        return StackSample(
            [str(frame) for stack in shown for frame in stack][: 2 * MOST_FRAMES],
            next((blocker for blocker in get_args(Blocker) if blocker in blockers), None),
            _is_in_backward(main) or _waits_for_thread(main),
            now - self._moved_at,
        )


def _is_native(thread: threading.Thread) -> bool:
    """`threading` makes a stand-in for a thread that it did not start, as soon as that one logs."""
    return isinstance(thread, getattr(threading, "_DummyThread", ()))


def _copy_stacks() -> tuple[list[Frame], dict[int, list[Frame]]]:
    """The main thread's, and if that may be waiting for other threads, theirs by their ids."""
    frames = sys._current_frames()
    del frames[threading.get_ident()]  # this very frame: a cycle that would keep the others alive
    main = _copy(frames.pop(threading.main_thread().ident or 0, None))
    if not (_is_in_backward(main) or _waits_for_thread(main)):
        return main, {}
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    stacks = {ident: _copy(frame) for ident, frame in frames.items()}
    return main, {
        ident: stack for ident, stack in stacks.items() if not _writes_checkpoint(names.get(ident, ""), stack)
    }
