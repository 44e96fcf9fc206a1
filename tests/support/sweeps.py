"""A sweep of shell commands for real jobs, in which one variant fails and the middle one is the best."""

from pathlib import Path

from tests.support.plans import put

TRAIN = """
set -e
until test -e "$1"; do sleep 0.1; done
test $LR != 0.3
mkdir -p out/final
echo $LR >> out/final/weights
for step in 1 2 3; do echo "step: $step loss: 1.${LR#0.}"; done
"""
SCORE = 'echo "{\\"accuracy\\": $(cat $CAMPAIGN_INPUT_MODEL/weights)}" > $CAMPAIGN_OUTPUT_SCORES'


def real_sweep(project):
    put(project.folder, {"train.sh": TRAIN})
    return {
        "tune": {
            "command": f"bash train.sh {project.gate}",
            "matrix": {"env.LR": [0.1, 0.2, 0.3]},
            "checkpoints": {"path": "out"},
            "outputs": {"hf": {"type": "directory", "from": "out/final"}},
            "limits": {"repeats": 1},
        },
        "score": {"command": SCORE, "inputs": {"model": "tune.hf"}, "outputs": {"scores": "metrics"}},
        "grpo": {
            "command": "cat {$CAMPAIGN_INPUT_MODEL,$CAMPAIGN_INPUT_OTHER}/weights > $CAMPAIGN_OUTPUT_HF",
            "inputs": {
                "model": {"from": "tune.hf", "best": "score.accuracy"},
                "other": {"from": "tune.hf", "best": "tune.loss"},
            },
            "outputs": {"hf": "file"},
        },
    }


def check_real_sweep(project):
    status = project.until_settled()
    stages = status["stages"]
    assert (status["state"], status["attention"]) == ("done", []), project.notes()
    assert Path(stages["grpo"]["outputs"]["hf"]).read_text().split() == ["0.2", "0.1"]
    assert len(stages["grpo"]["attempts"]) == 1
    choice = project.json("artifacts", "lineage", "grpo.hf")["lineage"][0]["choices"]["model"]
    assert [each["value"] for each in choice["candidates"]] == [0.1, 0.2, None]
    assert choice["job"] in [job["id"] for stage in stages.values() for job in stage["jobs"]]
    assert len(project.json("logs", "tune")["files"]) >= 3
    assert not list((project.folder / "out").iterdir())
