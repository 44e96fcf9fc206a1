"""A socket in the place of a node's agent, which keeps what trainers report."""

import contextlib
import json
import os
import socket
import uuid

from campaign.node.trainer import link, protocol


def settings(**keys):
    """The variable with which a job gives an attempt its settings."""
    return {protocol.VARIABLE: json.dumps({"version": protocol.VERSION, **keys})}


class ReportSink:
    def __init__(self):
        prefix = f"@reports-{uuid.uuid4().hex}"
        self.env = {"CAMPAIGN_AGENT": prefix, **settings()}
        self._listener, self._received = socket.socket(socket.AF_UNIX), {}
        self._listener.bind(f"\0{prefix[1:]}-{os.uname().nodename.lower().partition('.')[0]}")
        self._listener.listen(64)
        self._listener.setblocking(False)

    def use(self, monkeypatch, **keys):
        """For a trainer in this process."""
        for name, value in (self.env | settings(**keys)).items():
            monkeypatch.setenv(name, value)
        link.report.__self__.reset()

    def of_kind(self, kind):
        with contextlib.suppress(BlockingIOError):
            while True:
                self._received[self._listener.accept()[0]] = b""
        for peer in self._received:
            with contextlib.suppress(BlockingIOError):
                while chunk := peer.recv(1 << 20, socket.MSG_DONTWAIT):
                    self._received[peer] += chunk
        reports = [json.loads(line) for text in self._received.values() for line in text.splitlines()]
        return [report for report in reports if report.get("kind") == kind]

    def close(self):
        for each in (self._listener, *self._received):
            each.close()
        link.report.__self__.reset()
