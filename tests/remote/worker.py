"""An endpoint's worker: the real `execute_task`, in a fork for each line of standard input."""

import json
import os
import signal
import sys
import uuid
from pathlib import Path

from globus_compute_common import messagepack
from globus_compute_common.messagepack.message_types import Task
from globus_compute_endpoint.engines.helper import execute_task

# As on an endpoint that forbids pickles.
ALLOWED = [f"globus_compute_sdk.serialize.{name}" for name in ("PureSourceTextInspect", "JSONData")]


def execute(order):
    os.environ.clear()
    os.environ.update(order["env"])
    task_id, answer = uuid.UUID(order["id"]), Path(order["answer"])
    packed = execute_task(
        messagepack.pack(Task(task_id=task_id, task_buffer=order["buffer"])),
        task_id,
        run_dir=answer.parent,
        task_deserializers=ALLOWED,
        result_serializers=order["result_serializers"],
    )
    result = messagepack.unpack(packed)
    status, key = ("failed", "exception") if result.error_details else ("success", "result")
    partial = answer.with_suffix(".part")
    partial.write_text(json.dumps({"status": status, key: result.data, "details": result.details}))
    partial.rename(answer)


if __name__ == "__main__":
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for line in sys.stdin:
        if os.fork() == 0:
            try:
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                execute(json.loads(line))
            finally:
                os._exit(0)
