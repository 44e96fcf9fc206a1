"""`campaign init`: writes an example campaign file."""

from importlib import resources
from pathlib import Path

from campaign.base.errors import BadInput

NAME = "auroragpt.yaml"


def init() -> None:
    """Write auroragpt.yaml here: pretrain, SFT and GRPO, sized for a laptop."""
    text = (resources.files("campaign_recipes") / NAME).read_bytes()
    try:
        with open(NAME, "xb") as file:
            file.write(text)
    except FileExistsError:
        if not Path(NAME).is_file() or Path(NAME).read_bytes() != text:
            raise BadInput(f"{NAME} exists already, and is left as it is") from None
    print(f"Wrote {NAME}. Next: campaign run {NAME}")
