"""An operator's week on a real Slurm, by the commands in the manual."""

import json

import pytest

from tests.support.cluster import slurm_cluster
from tests.support.toy import expected

pytestmark = pytest.mark.slurm

FILE = """
name: demo
site: slurm
notify: cat >> {root}/told
stages:
  train:
    command: python toy.py --pace 0.1 --until {root}/gate {faults}
    nodes: 2
    spares: 1
    checkpoints: {{keep: 2}}
    guard: {{rollbacks: 0}}
    outputs: {{result: metrics}}
  sft:
    command: cp -r "$CAMPAIGN_INPUT_MODEL" "$CAMPAIGN_OUTPUT_MODEL"
    inputs: {{model: train}}
    outputs: {{model: file}}
  grpo:
    command: python grpo.py
    inputs: {{model: sft}}
    outputs: {{model: file}}
"""


def live_the_week(project, slurm):
    cli, file = project.cli, project.folder / "demo.yaml"

    # Monday
    (project.folder / "last-month.log").write_text(
        "step: 9  loss: 2\nOSError: [Errno 122] Disk quota exceeded\n"
    )
    assert "scope: storage" in cli("explain", "last-month.log").stdout
    (project.folder / "grpo.py").write_text("import oss")
    # Rank 0 waits for rank 1, as in a collective, so that step 33 is left for the second attempt.
    faults = "--fault abort:8:rank=1 --fault hang:8:rank=0 --fault nan:33:attempt=2"
    file.write_text(FILE.format(root=project.root, faults=faults))
    assert "#SBATCH --nodes=3" in cli("check", "demo.yaml").stdout
    assert "Froze demo.yaml" in cli("run", "demo.yaml", "--detach").stdout
    assert "Queued job 1 " not in cli("run", "demo.yaml", "--detach").stdout

    # Tuesday
    project.until_saved(attempt=2)
    assert "blame: sl2" in cli("explain", "train", "--attempt", "1").stdout
    assert "SIGABRT" in cli("hosts").stdout
    cli("hosts", "exclude", "sl2", "--reason", "slow, ticket open")
    assert "Attempt 2 on sl1, sl3" in cli("logs", "train", "-f").stdout

    # Wednesday: NaN. It stopped, withdrew its successor and told us.
    project.until_settled()
    assert "diverged" in cli("status", code=1).stdout
    assert [json.loads(line)["event"] for line in (project.root / "told").open()].count("failed") == 1
    assert slurm.queue() == []
    assert "train@30" in cli("artifacts").stdout
    cli("rollback", "train", "--to", "29")
    file.write_text(FILE.format(root=project.root, faults=""))
    assert "train: command:" in cli("run", "demo.yaml", "--detach", code=2).stderr
    assert "goes on from step 25" in cli("run", "demo.yaml", "--detach", "--update").stdout

    # Thursday
    assert "sl2" not in project.until_saved(attempt=3).hosts
    cli("artifacts", "pin", "train@5")
    cli("artifacts", "prune", "--dry-run")
    command = 'command=cp "$CAMPAIGN_INPUT_START/state.json" "$CAMPAIGN_OUTPUT_MODEL"'
    changes = ["--input", "start", "--set", "inputs.model=null", "--set", command]
    cli("branch", "train@5", "--like", "sft", "--name", "probe", *changes)
    project.wait(lambda: project.stage("probe")["state"] == "done", "the early branch")
    screen = cli("status").stdout
    assert all(words in screen for words in ("checkpoint at step", "queued (Dependency)", "excluded: sl2"))
    assert max(map(len, screen.splitlines())) <= 80
    assert "\x1b" not in screen

    # Friday and Saturday
    cli("stop")
    assert (project.json("status", code=1)["state"], slurm.queue()) == ("stopped", [])
    cli("run", "demo.yaml", "--detach")
    project.until_saved(attempt=4)
    cli("stop", "--now")
    assert slurm.queue() == []

    # Sunday: GRPO dies on a typo, and only it runs again.
    project.gate.touch()
    assert "No module named 'oss'" in project.run(code=1)["stages"]["grpo"]["reason"]
    assert "No module named 'oss'" in cli("explain", "grpo").stdout
    (project.folder / "grpo.py").write_text("import os; open(os.environ['CAMPAIGN_OUTPUT_MODEL'], 'w')")
    assert "sft is done and is skipped" in cli("run", "demo.yaml", "--update").stdout
    assert project.result()["value"] == expected(project.result()["step"])
    assert [made["stage"] for made in project.json("artifacts", "lineage", "grpo")["lineage"]] == [
        "grpo",
        "sft",
        "train",
    ]
    cli("report")
    assert "slow, ticket open" in (project.dir / "report.html").read_text()
    assert slurm.queue() == []


def test_the_week(project):
    with slurm_cluster(nodes=5) as slurm:
        project.use(slurm.env)
        try:
            live_the_week(project, slurm)
        finally:
            project.close()
            project.close = lambda: None
