"""Commands that were recorded on OpenPBS 23.06.06, by case."""

import json
from pathlib import Path

_LINES = Path(__file__).with_name("openpbs-23.06.06.jsonl").read_text().splitlines()
RECORDED = {record["case"]: record for record in map(json.loads, _LINES)}
