"""One base model, a sweep of learning rates from it, and an ordinary Parsl app that picks the best."""

import parsl
from parsl.config import Config

from campaign import CampaignExecutor, File, Metrics, stage_app

OUTPUTS = '--model "$CAMPAIGN_OUTPUT_MODEL" --scores "$CAMPAIGN_OUTPUT_SCORES"'


@stage_app(walltime="5m", outputs={"model": File, "scores": Metrics})
def pretrain() -> str:
    return f"python fit.py --slope 3 --lr 0.1 --steps 100 {OUTPUTS}"


@stage_app(walltime="5m", outputs={"model": File, "scores": Metrics})
def tune(base: File, lr: float) -> str:
    return f'python fit.py --init "$CAMPAIGN_INPUT_BASE" --slope 4 --lr {lr} --steps 10 {OUTPUTS}'


@parsl.python_app
def best(*scores: Metrics) -> str:
    winner = min(scores, key=lambda score: score.read()["loss"])
    return f"{winner.stage} is best, with a loss of {winner.read()['loss']:.4f}"


if __name__ == "__main__":
    # On a cluster: CampaignExecutor("sweep", provider=SlurmProvider(partition="debug"))
    with parsl.load(Config(executors=[CampaignExecutor("sweep")], initialize_logging=False)):
        base = pretrain()
        rates = {"low": 0.01, "middle": 0.1, "high": 0.95}
        tuned = [tune(base["model"], lr, stage_name=f"tune-{name}") for name, lr in rates.items()]
        print(best(*(stage["scores"] for stage in tuned)).result())
