"""The `count` recipe's schema. `campaign check` imports this, so it leaves the trainer alone."""

from pydantic import BaseModel, Field

from campaign.plugins import Recipe


class CountArguments(BaseModel):
    steps: int = Field(ge=1, description="The last number to add.")
    save_every: int = Field(10, ge=1, description="Steps between checkpoints.")


COUNT = Recipe("campaign_example.train:run", CountArguments, outputs={"result": "metrics"}, keep=2)
