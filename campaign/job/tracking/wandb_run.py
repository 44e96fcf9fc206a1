"""A stage's run in Weights & Biases, which every job resumes.

W&B cannot take back a row. So a step is sent under its metrics' names only once a trusted checkpoint or the
stage's end has settled it, and until then the newest values go under `live/`.
"""

import hashlib
import math
import os
from collections.abc import Sequence
from pathlib import Path

import wandb

from campaign.base.disk import Record, read_record, write_record
from campaign.job.tracking.rows import AttemptRows, MetricRow, TrackedAttempt, printable
from campaign.journal.layout import RunDir

_LIVE = "live/"
_OURS = ("step", "attempt")


class WandbRun:
    def __init__(self, run: RunDir, stage: str, folder: Path, settings: Record) -> None:
        self._run, self._stage, self._record = run, stage, folder / "sent.json"
        # The last whole attempt; the attempt and step last sent; and the rows so far, W&B's own step.
        self._sent = read_record(self._record) or {"done": 0, "attempt": 0, "step": 0, "rows": 0}
        self._rows: AttemptRows | None = None
        self._sent_earlier = -math.inf  # of the open attempt, by another process
        self._keys: dict[tuple[str, str], str] = {}
        self._wandb = wandb.init(
            id=hashlib.sha256(f"{run.id}/{folder.name}".encode()).hexdigest()[:20],
            resume="allow",
            name=folder.name,
            group=run.name,
            project=settings["project"] or os.environ.get("WANDB_PROJECT") or run.name,
            entity=settings["entity"],
            mode=settings["mode"],
            dir=folder,
            save_code=False,
            # This process's output, machine and code are not the trainer's.
            settings=wandb.Settings(
                console="off", disable_git=True, x_disable_stats=True, x_disable_meta=True
            ),
        )

    def sync(self, attempts: Sequence[TrackedAttempt], settled: float) -> None:
        before = dict(self._sent)
        for attempt in attempts:
            if attempt.number > self._sent["done"] and not self._send(attempt, settled):
                break
        if self._sent != before:
            write_record(self._record, self._sent)

    def _send(self, attempt: TrackedAttempt, settled: float) -> bool:
        """Whether all of it has been sent that ever will be."""
        if self._rows is None or self._rows.number != attempt.number:
            self._rows = AttemptRows(self._run, self._stage, attempt)
            self._sent_earlier = self._sent["step"] if self._sent["attempt"] == attempt.number else -math.inf
        newest = self._rows.read()
        is_closed = attempt.has_ended and (math.isfinite(attempt.limit) or math.isinf(settled))
        for row in self._rows.take(attempt.limit if is_closed else settled):
            if row.step > self._sent_earlier:
                self._log("", attempt, row)
                self._sent |= {"attempt": attempt.number, "step": row.step}
        if is_closed:
            self._sent["done"] = attempt.number
        elif newest:
            self._log(_LIVE, attempt, newest)
        return is_closed

    def _log(self, prefix: str, attempt: TrackedAttempt, row: MetricRow) -> None:
        values = {self._key(prefix, name): value for name, value in row.values.items()}
        own = {f"{prefix}step": row.step, f"{prefix}attempt": attempt.number}
        self._wandb.log(values | own, step=self._sent["rows"], commit=True)
        self._sent["rows"] += 1

    def _key(self, prefix: str, name: str) -> str:
        """A name that would be taken for one of ours or of W&B's goes under `metrics/`."""
        if (prefix, name) not in self._keys:
            key = printable(name).replace("*", "x")
            key = f"metrics/{key}" if key in _OURS or key.startswith(("_", _LIVE)) else key
            self._keys[prefix, name] = prefix + key
            self._wandb.define_metric(prefix + key, step_metric=f"{prefix}step")
        return self._keys[prefix, name]

    def close(self) -> None:
        self._wandb.finish()
