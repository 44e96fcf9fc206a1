"""Reads an attempt's output as it comes: into the job's log, and for steps, losses and errors."""

import fcntl
import logging
import os
import re
import select
import socket
import sys
import threading
from collections.abc import Callable
from dataclasses import replace

from campaign.base import clock
from campaign.base.diagnosis import Diagnosis
from campaign.base.job_log import JobLog
from campaign.logs.metrics import MetricListener
from campaign.logs.progress import ProgressReader, Reading
from campaign.logs.reader import LogReader
from campaign.node import threads
from campaign.policy.diagnose import RankExit
from campaign.supervisor.log_writer import LogWriter

_THREAD = "output"
_CHUNK = 1 << 20
_FLUSH_SECONDS = 30
# Our checkpointer tells what a save cost only by this sentence if it is old, or cannot reach an agent.
_RELEASED_SAVE = re.compile(rb"; training stalled (\d{1,6}\.\d+) s")

log = logging.getLogger(__name__)


class OutputReader:
    """Owns the pipe into which the launcher writes, and the thread that empties it.

    The trainer dies if the pipe closes, so an exception in a parser or a listener costs only that one call.
    """

    def __init__(
        self,
        job_log: JobLog,
        reader: LogReader,
        listener: Callable[[Reading], None],
        take_metrics: MetricListener,
    ) -> None:
        self.bytes_read = 0
        self.logged_stalls: list[float] = []  # seconds, one for each save
        self.unparsed_at: float | None = None  # when a step may have been missed, if none was read since
        self._reader, self._listener = reader, listener
        self._take_metrics = take_metrics
        self._metrics: list[tuple[int, int | None, dict[str, float]]] = []  # each after so many readings
        self._progress = self._new_progress_reader()
        self._writer = LogWriter(job_log.write)
        self._lock = threading.Lock()  # over `_reader`
        self._source, self.sink = os.pipe()
        self._stop_reader, self._stop_writer = socket.socketpair()  # `close` wakes the thread by this
        if sys.platform == "linux":
            try:  # a flood is then read in few, large pieces
                fcntl.fcntl(self.sink, fcntl.F_SETPIPE_SZ, _CHUNK)
            except OSError as error:
                log.debug("The output's pipe keeps its usual size: %s", error)
        self._poll = select.poll()
        for descriptor in (self._source, self._stop_reader.fileno()):
            self._poll.register(descriptor, select.POLLIN)
        self._thread = threads.start_thread(_THREAD, self._pump, restart=True)

    def _new_progress_reader(self) -> ProgressReader:
        return ProgressReader(self._hold_metrics)

    def _hold_metrics(self, step: int | None, values: dict[str, float]) -> None:
        self._metrics.append((self._progress.readings_in_chunk, step, values))

    @property
    def announced(self) -> str | None:
        """The phase, such as a save, that the log says is under way."""
        return self._progress.announced

    @property
    def names_epochs(self) -> bool:
        return self._progress.names_epochs

    @property
    def bar_advances(self) -> int:
        """How often the bar of an evaluation, an upload or the like has advanced."""
        return self._progress.bar_advances

    def _pump(self) -> None:
        while self._await_more() and (chunk := os.read(self._source, _CHUNK)):
            self._writer.add(chunk)
            self.bytes_read += len(chunk)
            self._parse(chunk)
        self._writer.close()
        self._stop_reader.close()
        os.close(self._source)

    def _await_more(self) -> bool:
        """False once nothing is waiting and `close` has said that nothing more can come."""
        return self._source in dict(self._poll.poll())

    def _parse(self, chunk: bytes) -> None:
        now = clock.monotonic()
        with threads.surviving(_THREAD), self._lock:
            self._reader.feed(chunk, now)
        self.logged_stalls.extend(map(float, _RELEASED_SAVE.findall(chunk)))
        try:
            readings = self._progress.feed(chunk, now)
        except Exception as error:
            threads.report_failure(_THREAD, error)
            self._progress = self._new_progress_reader()  # its state may be what it failed on
            self.unparsed_at = now
            return
        metrics, self._metrics, passed = self._metrics, [], 0
        for after, step, values in metrics:  # in the log's order, since one without a step gets the latest
            self._pass_on(readings[passed:after])
            self._take_metrics(step, values)
            passed = after
        self._pass_on(readings[passed:])

    def _pass_on(self, readings: list[Reading]) -> None:
        for reading in readings:
            with threads.surviving(_THREAD):
                self._listener(reading)
            self.unparsed_at = None

    def drain(self, seconds: float) -> None:
        """Wait for the end of the output, which a process left behind can put off for ever."""
        self._thread.join(seconds)

    def close(self, writers_are_dead: bool) -> None:
        """A killed process holds the pipe open until its memory is freed, which takes a while."""
        if not writers_are_dead:
            self.drain(1)
        self._stop_writer.close()
        self.drain(_FLUSH_SECONDS if writers_are_dead else 1)  # the last lines may hold a NaN
        self._writer.flush(_FLUSH_SECONDS)

    def forget_errors(self, older_than: float) -> None:
        """Training has made progress within so many seconds, so older errors did not end it."""
        with self._lock:
            self._reader.outlive(clock.monotonic() - older_than)

    def attribute(self, exits: list[RankExit]) -> list[RankExit]:
        """Tell the log's reader which failed rank wrote which errors. Drops a tail with only old ones."""
        with self._lock:
            return [replace(ending, stderr="") if self._is_outdated(ending) else ending for ending in exits]

    def _is_outdated(self, ending: RankExit) -> bool:
        if not ending.failed or not ending.stderr:
            return False
        return not self._reader.attribute(ending.rank, ending.stderr, ending.signal is not None, ending.host)

    def diagnose(self, exit_code: int | None) -> Diagnosis:
        with self._lock:
            return self._reader.diagnose(exit_code)
