"""Lightning's checkpoints."""

from pathlib import Path

from campaign.base.files import exists, files_under, is_folder, names_in, read_if_there
from campaign.frameworks.common import LastFileLayout
from campaign.frameworks.deepspeed import DeepSpeedLayout
from campaign.frameworks.nemo import unfinished
from campaign.frameworks.protocol import Completeness


class LightningLayout(LastFileLayout):
    """`epoch=0-step=N.ckpt` is one file that appears by rename, or a folder of FSDP's or DeepSpeed's."""

    name_pattern = r"(?:.*[-_])?step=(\d+).*\.ckpt"
    single_file = True
    last_files = (".metadata", "meta.pt")

    def judge(self, path: Path, step: int, previous: Path | None) -> Completeness:
        if flaw := unfinished(path):  # NeMo 1 saves through Lightning
            return Completeness(path, flaw)
        if not is_folder(path) or names_in(path).isdisjoint(("checkpoint", "latest")):
            return super().judge(path, step, previous)
        # DeepSpeed saves under the tag `checkpoint`, and then writes its pointer.
        pointer = path / "latest"
        tag = (read_if_there(pointer) or "").strip()
        if not tag or not exists(path / tag):
            return Completeness(pointer, "it has no latest")
        return Completeness(pointer, DeepSpeedLayout().missing(path / tag, files_under(path / tag)))
