"""The layout and the adapter that the guide to frameworks prints, around a framework such as it describes."""

import re

from tests.manual.pages import blocks, page

ACME = """
import os
import time
from pathlib import Path


class Loop:
    folder, rank, total = "out", 0, 100
    step = weight = 0

    def all_reduce(self, numbers):
        return numbers

    def write(self, path):
        Path(path).mkdir(parents=True, exist_ok=True)
        Path(path, "state").write_text(f"{self.step} {self.weight}")
        Path(path, "DONE").touch()

    def load(self, path):
        if path:
            self.step, self.weight = map(int, Path(path, "state").read_text().split())

    def fit(self, after_step):
        while self.step < self.total:
            time.sleep(0.05)  # a real step takes time, and the guide saves by the clock
            self.step += 1
            self.weight += self.step
            after_step(1 / self.step)
            while self.step == 90 and os.environ["CAMPAIGN_ATTEMPT"] == "1":  # for a drill that is late
                time.sleep(1)
"""

SCRIPT = """
import os
import acme

loop = acme.Loop()
loop.fit()
open(os.environ["CAMPAIGN_OUTPUT_WEIGHT"], "w").write(str(loop.weight))
"""


def test_a_script_with_no_code_for_saving_resumes_through_the_guides_adapter(project):
    text = page("frameworks.md")
    layout, adapter = blocks(text, "python")
    (argument,) = re.findall(r"`(adapter=Adapter\(.*?\))`", text)
    entry_point = "acme = campaign_example.acme:FRAMEWORK"
    imports = "from pathlib import Path\nfrom campaign.frameworks import Adapter\n"
    files = {
        "acme.py": ACME,
        "campaign_example/__init__.py": "",
        "campaign_example/acme.py": imports + layout.replace("step_lines=", f"{argument}, step_lines="),
        "campaign_example/acme_adapter.py": adapter,
        "example-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: example\nVersion: 1\n",
        "example-1.dist-info/entry_points.txt": f"[campaign.frameworks]\n{entry_point}\n",
    }
    for name, content in files.items():
        (path := project.root / "site" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)
    project.use({"PYTHONPATH": str(project.root / "site")})
    (project.folder / "train.py").write_text(SCRIPT)
    keys = {"checkpoints": {"every": "1s"}, "drill": 60, "outputs": {"weight": "file"}}
    project.write({"train": {"command": "python train.py", **keys}})

    stage = project.run()["stages"]["train"]

    assert (stage["state"], stage["source"]) == ("done", "acme")
    crashed, resumed = stage["attempts"]
    assert crashed["resumed_from"] is None
    assert resumed["resumed_from"] > 0
    with open(stage["outputs"]["weight"]) as weight:
        assert weight.read() == "5050"
