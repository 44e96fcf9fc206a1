"""Plans that are frozen without a job, and files for them."""

from campaign.journal.layout import RunDir
from campaign.journal.state import State
from campaign.plan.apply import declare, propose_plan
from campaign.spec.load import load_plan


def put(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def contents(path):
    return {str(file.relative_to(path)): file.read_text() for file in path.rglob("*") if file.is_file()}


def taking(place, kind="hf-checkpoint", command="true", **keys):
    return {"command": command, "outputs": {"hf": {"type": kind, "from": str(place)}}, **keys}


def freeze(project, stages, update=False, rerun=(), **top):
    project.write(stages, **top)
    file, state = project.folder / "demo.yaml", State(RunDir.create(project.dir, "demo"))
    declare(state, propose_plan(load_plan(file), file, project.dir, rerun), update)
    state.refresh()
    return state
