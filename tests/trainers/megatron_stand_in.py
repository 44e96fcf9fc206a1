"""Stands in for pretrain_gpt.py, which needs GPUs: its flags, log line, checkpoints and exits.

It waits for the signal at iteration 130, and the batch of iteration 250 gives a NaN.
"""

import argparse
import json
import signal
import sys
import time
from pathlib import Path

parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("--save", type=Path)
parser.add_argument("--load", type=Path)
parser.add_argument("--save-interval", type=int)
parser.add_argument("--train-iters", type=int)
parser.add_argument("--exit-signal-handler", action="store_true")
parser.add_argument("--exit-on-missing-checkpoint", action="store_true")
parser.add_argument("--iterations-to-skip", type=int, nargs="+", default=[])
args, _ = parser.parse_known_args()
POINTER = "latest_checkpointed_iteration.txt"

signals = []
if args.exit_signal_handler:
    signal.signal(signal.SIGTERM, lambda number, frame: signals.append(number))

iteration, trained = 0, []
if (args.load / POINTER).exists():
    iteration = int((args.load / POINTER).read_text())
    trained = json.loads((args.load / f"iter_{iteration:07d}" / "__0_0.distcp").read_text())
elif args.exit_on_missing_checkpoint:
    sys.exit()


def save():
    folder = args.save / f"iter_{iteration:07d}"
    folder.mkdir(exist_ok=True)
    (folder / "__0_0.distcp").write_text(json.dumps(trained))
    (folder / ".metadata").write_text("{}")
    (folder / "metadata.json").write_text('{"sharded_backend": "torch_dist"}')
    (args.save / POINTER).write_text(str(iteration))


while iteration < args.train_iters:
    iteration += 1
    if iteration in args.iterations_to_skip:
        continue
    if iteration == 250:
        raise RuntimeError(
            f"Rank 0, node here, device 0, iteration {iteration}: "
            "Unexpected result nan (message='found NaN in local forward loss calculation')"
        )
    trained.append(iteration)
    print(
        f" [2026-01-01 00:00:00.000000] iteration {iteration:8d}/{args.train_iters:8d} |"
        f" consumed samples: {64 * iteration:12d} | lm loss: {3 + 1 / iteration:.6E} | loss scale: 1.0 |"
        " grad norm: 1.000 | number of skipped iterations:   0 | number of nan iterations:   0 |"
    )
    while iteration == 130 and not signals:
        time.sleep(0.05)
    if signals or iteration % args.save_interval == 0:
        save()
    if signals:
        sys.exit(0)
