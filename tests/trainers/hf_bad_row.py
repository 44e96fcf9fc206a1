"""An ordinary Trainer script that fits a line. One of its 400 rows holds a NaN."""

import torch
from transformers import Trainer, TrainingArguments, set_seed


class Line(torch.nn.Linear):
    def forward(self, x, labels):
        return {"loss": (super().forward(x) - labels).square().mean()}


set_seed(0)
rows = [{"x": x, "labels": 3 * x} for x in torch.randn(400, 1)]
rows[7]["x"] = torch.tensor([float("nan")])
settings = TrainingArguments(
    "out",
    per_device_train_batch_size=4,
    num_train_epochs=2,
    learning_rate=0.1,
    save_steps=20,
    report_to="none",
)
trainer = Trainer(model=Line(1, 1), args=settings, train_dataset=rows)
trainer.train()
trainer.save_model("out/final")
