"""Runs lm-eval on the stage's model, and writes its scores as one flat JSON object."""

import json
import os
import sys
from pathlib import Path

import lm_eval
import torch
from lm_eval.tasks import TaskManager

report = lm_eval.simple_evaluate(
    model="hf",
    model_args={"pretrained": os.environ["CAMPAIGN_INPUT_MODEL"]},
    tasks=sys.argv[1:],
    task_manager=TaskManager(include_path="tasks"),
    device=str(torch.accelerator.current_accelerator(check_available=True) or "cpu"),
    batch_size=8,
)
scores = {
    f"{task}/{metric.removesuffix(',none')}": value
    for task, results in report["results"].items()
    for metric, value in results.items()
    if isinstance(value, float) and "stderr" not in metric
}
print(scores)
Path(os.environ["CAMPAIGN_OUTPUT_SCORES"]).write_text(json.dumps(scores))
