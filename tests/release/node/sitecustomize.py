"""Put on the release's PYTHONPATH, this notes in $TAP what its supervisor writes for the nodes."""

import json
import os
import sys

if "campaign.chain.job" in sys.orig_argv:
    from campaign.base import disk
    from campaign.node import wire

    write_record, write = disk.write_record, wire.Channel.write

    def note(kind, value):
        with open(os.environ["TAP"], "a") as tap:
            tap.write(json.dumps([kind, value]) + "\n")

    def note_record(path, *arguments, **keywords):
        write_record(path, *arguments, **keywords)
        if path.name in ("agents.json", "launch.json"):
            note(path.name, json.loads(path.read_text()))

    def note_request(channel, line):
        note("request", json.loads(line))
        return write(channel, line)

    disk.write_record, wire.Channel.write = note_record, note_request
