"""A scheduler whose queue is a folder of files, so that forked children share it."""

import json
import threading
from os import replace as _replace  # the real one, also where a test counts or fails such calls

from campaign_providers.jobs import Allocation, JobInfo


class FolderScheduler:
    def __init__(self, queue):
        self.queue, self.own_job = queue, None
        queue.mkdir(parents=True)

    def point(self):
        """Called before and after each change to the queue."""

    def startable(self):
        """The first job that may start, if there is one."""
        ended = self.jobs("ended")
        return next(
            (i for i, j in self.jobs("queued").items() if j["after"] is None or j["after"] in ended), None
        )

    def jobs(self, *states):
        found = {path.name: json.loads(path.read_text()) for path in self.queue.iterdir()}
        return {id: found[id] for id in sorted(found, key=int) if not states or found[id]["state"] in states}

    def put(self, id, **fields):
        """By a rename, since a job's other threads may read the queue, or be killed as they write to it."""
        draft = self.queue.with_name(f"draft-{threading.get_native_id()}")
        draft.write_text(json.dumps(self.jobs().get(id, {}) | fields))
        _replace(draft, self.queue / id)

    def submit(self, request):
        self.point()
        id = str(len(self.jobs()) + 1)
        self.put(id, name=request.name, after=request.after, arguments=request.command[-3:], state="queued")
        self.point()
        return id

    def status(self, ids):
        return {id: JobInfo(id, self.jobs()[id]["state"], self.jobs()[id]["name"]) for id in ids}

    def find(self, name):
        return list(
            self.status([i for i, j in self.jobs("queued", "running").items() if j["name"] == name]).values()
        )

    def cancel(self, id, name):
        self.point()
        self.put(id, state="ended")
        self.point()

    def exclude(self, id, request):
        pass

    def allocation(self):
        return Allocation(self.own_job, ("n1",), None)
