"""Fails every file-system call of a job's life in turn: `python -m benchmarks.every_call [--part I/N]`."""

import argparse
import collections
import sys
import tempfile
from pathlib import Path

from tests.storage.failing_calls import MODES, ONCE, OUTAGE
from tests.storage.life import Life

SUPERVISOR = {"only_from": ("attempt_runner.py", "agent_pool.py")}


def cases(folder, modes):
    """All calls with the scripted trainer, and then the supervisor's own with real ranks."""
    for real_ranks, where in ((False, {}), (True, SUPERVISOR)):
        calls = Life(folder, real_ranks).run(**where)
        threads = collections.Counter(thread for job in calls for thread, _ in job)
        print(
            f"{'real ranks' if real_ranks else 'scripted'}: {threads.total()} calls, {dict(threads)}",
            flush=True,
        )
        for mode in modes:
            for job, made in enumerate(calls) if not real_ranks or mode in (ONCE, OUTAGE) else ():
                yield from ((real_ranks, job, {"at": at, "mode": mode, **where}) for at in range(len(made)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", default="1/1", help="run only every Nth case, from the Ith")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=[ONCE, OUTAGE])
    options = parser.parse_args()
    first, parts = map(int, options.part.split("/"))
    ran, failed = collections.Counter(), 0
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name, "life")
        for real_ranks, job, fault in list(cases(folder, options.modes))[first - 1 :: parts]:
            life = Life(folder, real_ranks)
            try:
                life.run(job, **fault)
                life.check()
            except AssertionError as error:
                failed += 1
                print(f"FAILED job {job}, {fault}: {str(error)[-1500:]}", flush=True)
            ran[fault["mode"]] += 1
    print(f"{ran.total()} runs, {dict(ran)}; {failed} failed")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
