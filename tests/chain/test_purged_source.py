"""A purge takes parts of the frozen source. They come back from unchanged originals, and from no others."""

import os
import shutil
import time

import pytest

from campaign.base.errors import BadInput
from campaign.journal.layout import RunDir
from campaign.journal.state import State
from campaign.plan.apply import declare, propose_plan
from campaign.plan.source_repair import prepare_source, repair_sources, require_code
from campaign.spec.load import load_plan
from tests.chain.test_frozen_source import put
from tests.support.campaigns import toy

FILES = {"lib/model.py": "model", "settings.json": "{}", "big.log": "data", "../beside/x": "beside"}


def apply_file(project, update=False, rerun=()):
    """`campaign run`, up to the point where it would queue jobs."""
    file = project.folder / "demo.yaml"
    new_plan = propose_plan(load_plan(file), file, project.dir, rerun)
    return declare(State(RunDir.create(project.dir, "demo")), new_plan, update)


def frozen_copy(project):
    return project.dir / project.state().plans.stages["train"].workdir


@pytest.fixture
def copy(project):
    put(project.folder, FILES)
    os.utime(project.folder / "toy.py", (1e9, 1e9))
    project.write({"train": toy("../beside/x")})
    apply_file(project)
    return frozen_copy(project)


def test_a_copy_of_an_old_file_is_new(copy):
    assert time.time() - (copy / "toy.py").stat().st_mtime < 3600


@pytest.mark.parametrize("by", ["run", "repair", "job"])
@pytest.mark.parametrize("what", ["toy.py", "lib", "settings.json", "big.log", "../beside", "."])
def test_what_has_gone_is_restored(project, copy, what, by):
    shutil.move((copy / what).resolve() if what == "." else copy / what, project.root / "purged")
    state = project.state()
    if by == "run":
        assert not apply_file(project).froze
    elif by == "repair":
        require_code(repair_sources(state))
    else:
        prepare_source(state.run, state.plans.stages["train"])
    assert {name: (copy / name).read_text() for name in FILES} == FILES
    assert not any((copy / name).is_symlink() for name in ("toy.py", "lib", "settings.json"))


@pytest.mark.parametrize("also", ["", "toy.py", "everything"])
def test_the_list_of_files_is_worked_out_again(project, copy, also):
    (top,) = project.dir.glob("source/*")
    (top / "source.json").unlink()
    if also == "everything":
        shutil.rmtree(top)
    elif also:
        (copy / also).unlink()
    assert not apply_file(project).froze
    assert (copy / "toy.py").read_text() == (project.folder / "toy.py").read_text()


def test_damaged_code_is_restored_and_a_commands_own_writing_is_kept(project, copy):
    put(copy, {"lib/model.py": "mod", "settings.json": "written by a stage"})
    said = " ".join(apply_file(project).effects)
    assert "Restored lib/model.py" in said
    assert "settings.json has changed" in said
    assert (copy / "lib/model.py").read_text() == "model"
    assert (copy / "settings.json").read_text() == "written by a stage"


@pytest.mark.parametrize("list_too", [False, True])
def test_a_changed_original_stands_in_only_after_an_update(project, copy, list_too):
    changed = {"lib/model.py": "edited", "settings.json": "edited"}
    put(project.folder, changed)
    for path in [*(copy / name for name in changed), *project.dir.glob("source/*/source.json")][
        : 2 + list_too
    ]:
        path.unlink()
    state = project.state()
    prepare_source(state.run, state.plans.stages["train"])
    with pytest.raises(BadInput, match="--update"):
        apply_file(project)
    assert "--update" in " ".join(repair_sources(state)[0].lines())
    assert not any(os.path.lexists(copy / name) for name in changed)
    apply_file(project, update=True)
    assert (frozen_copy(project) / "lib/model.py").read_text() == "edited"


def test_repair_queues_no_job_that_would_miss_its_code(project, copy):
    (copy / "toy.py").unlink()
    put(project.folder, {"toy.py": "edited"})
    assert "--update" in project.cli("run", "demo.yaml", "--repair", code=2).stderr
    assert not project.state().slots("train")
