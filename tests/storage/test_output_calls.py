"""A failed file-system call costs neither a branch's working folder nor an output that is taken from it."""

import multiprocessing
import random
import shutil

import pytest

from campaign.artifacts.checksums import LOCAL_HASHER
from campaign.base import clock
from campaign.base.storage import OutageWaiter, waiting_with
from campaign.chain.environment import workdir
from campaign.chain.stage_run import StageRun
from campaign.job.output_places import OutputPlaces
from campaign.job.outputs import commit_outputs
from campaign.journal.lease import newest_lease
from campaign.plan.branch import branch
from campaign.plan.folder_mirror import prepare_own_folder
from tests.storage.failing_calls import MODES, FailingCalls, SkippingClock
from tests.support.plans import contents, freeze, put, taking

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")

SAMPLE = 12
EXPORT = {"config.json": "{}", "model.safetensors": "new"}


def two_attempts(project, state, at, mode):
    """Runs in a forked child, since the failing calls are never undone."""
    failing, run = FailingCalls(project.root, at, mode), StageRun(state, state.plans.stages["b"])
    out = workdir(run.dir, run.version) / "out"
    failing.install()
    with clock.replaced_by(SkippingClock()), waiting_with(OutageWaiter(lambda waited, error: True)):
        for written in ({"tokenizer.json": "first", "pytorch_model.bin": "old"}, EXPORT):
            with failing.uncounted():
                lease = newest_lease(run.dir.leases("b")).take_next(None, None)
            prepare_own_folder(run)
            places = OutputPlaces(run, lease)
            with failing.uncounted():
                put(out / "final", written)
        assert (places.link(), places.copy()) == (None, None)
        with failing.uncounted():
            assert commit_outputs(run, lease, None, {}, LOCAL_HASHER)
            (project.root / "calls").write_text(str(len(failing.calls)))
            assert (out / "log").read_text() == "parent"


@pytest.mark.parametrize("mode", MODES)
def test_a_failed_call_costs_nothing(project, mode):
    put(project.folder, {"out/log": "parent", "out/checkpoint-5/model.pt": "", "data.pt": ""})
    state = freeze(project, {"train": taking("out/final")})
    branch(state, "train@20", "train", "b")

    def check(at):
        child = multiprocessing.get_context("fork").Process(
            target=two_attempts, args=(project, state, at, mode)
        )
        child.start()
        child.join()
        assert child.exitcode == 0, f"call {at}"
        assert contents(state.run.outputs("b", 1) / "hf") == EXPORT | {"tokenizer.json": "first"}
        shutil.rmtree(state.run.outputs("b", 1))
        shutil.rmtree(state.run.stage("b"))

    check(None)
    count = int((project.root / "calls").read_text())
    for at in random.Random(mode).sample(range(count), SAMPLE):
        check(at)
