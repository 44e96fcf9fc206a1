"""Runs a JSON list of `campaign` command lines, and prints each one's exit code and standard output."""

import contextlib
import io
import json
import shlex
import sys

from campaign.cli.main import main


def call(command):
    sys.argv = ["campaign", *shlex.split(command)]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            main()
        except SystemExit as leaving:
            return leaving.code, output.getvalue()
    return 0, output.getvalue()


if __name__ == "__main__":
    print(json.dumps([call(command) for command in json.loads(sys.argv[1])]))
