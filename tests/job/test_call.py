"""The process of a `function` stage."""

import subprocess
import sys

import pytest

from campaign.node import call

SHOW = "import gc\n{setting}\ndef show():\n    print(gc.isenabled(), gc.get_threshold())\n"


@pytest.mark.parametrize("setting", ["", "gc.disable()", "gc.set_threshold(5000, 20)"])
def test_a_function_gets_the_garbage_collector_as_its_module_left_it(tmp_path, setting):
    (tmp_path / "mine.py").write_text(SHOW.format(setting=setting))
    called, plain = (
        subprocess.check_output([sys.executable, *arguments], cwd=tmp_path)
        for arguments in ([call.__file__, "mine:show", "{}"], ["-c", "import mine; mine.show()"])
    )
    assert called == plain
