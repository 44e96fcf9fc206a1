import torch

from campaign.train import report_metrics


def test_the_first_ranks_numbers_reach_the_job(reports, monkeypatch):
    reports.use(monkeypatch)
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        loss = torch.tensor(0.5, requires_grad=True)
        report_metrics(3, {"rank": int(rank), "val": {"loss": loss}, "all": torch.ones(2), "text": "x"})
    assert reports.of_kind("metrics") == [
        {"kind": "metrics", "step": 3, "values": {"rank": 0, "val/loss": 0.5}}
    ]
