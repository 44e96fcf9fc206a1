"""Score the diagnosis against labelled logs: python benchmarks/log_accuracy.py FILE.jsonl..."""

import json
import sys
from pathlib import Path

from campaign.logs.reader import LogReader


def score(cases):
    scopes = culprits = named = innocent = 0
    for case in cases:
        reader = LogReader(case["hosts"], case["ranks_per_host"])
        reader.feed(case["log"].encode())
        diagnosis = reader.diagnose(case["exit_code"])
        right_scope = diagnosis.scope in (case["scope"], *case["also_ok"])
        blamed, guilty = set(diagnosis.blame), set(case["blame"])
        scopes += right_scope
        culprits += bool(guilty)
        named += bool(guilty) and guilty <= blamed
        innocent += bool(blamed - guilty)
        if not right_scope or blamed != guilty:
            print(f"{case['id']}: expected {case['scope']} {sorted(guilty)}, got {diagnosis.scope}")
            print(f"    {diagnosis.reason}")
    print(f"scope {scopes}/{len(cases)}, culprit {named}/{culprits}, logs with an innocent blamed {innocent}")


if __name__ == "__main__":
    for name in sys.argv[1:]:
        score([json.loads(line) for line in Path(name).read_text().splitlines()])
