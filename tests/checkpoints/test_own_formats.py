"""Whole runs of scripts that save in ways of their own, and resume by themselves."""

import textwrap

import pytest

from tests.checkpoints.test_doubtful_saves import resumed_from
from tests.checkpoints.test_other_trainers import trainer

LOOP = """
attempt = int(os.environ["CAMPAIGN_ATTEMPT"])

def committed(step):
    until((manifests / f"step-{step}.json").exists)

def copies():
    try:
        return {(file, file.stat().st_mtime) for file in manifests.glob("*.json")}
    except FileNotFoundError:  # one was pruned since the listing
        return copies()

start, loss = load() or (0, 3.0)
for step in range(start + 1, 41):
    loss = math.nan if (attempt, step) == (1, NAN_AT) else loss - 0.01
    time.sleep(0.03)
    print(f"step {step}/40 loss {loss:.3f}")
    if step % 10 == 0:
        store(step, json.dumps([step, loss]))
    if (attempt, step) in CRASHES:
        os._exit(1)
finish((start, math.isfinite(loss)))
"""
IN_PLACE = """
    file = root / "ckpt.pt"
    def load():
        assert resume == (str(file) if file.exists() else "")
        return file.exists() and json.loads(file.read_text())
    def store(step, state):
        if (attempt, step) == (1, TORN_AT):
            file.write_text(state[:5])
            os._exit(1)
        if (attempt, step) == (1, NAN_AT):  # a copy gets the last step that the job had read
            curve = root.parent / "curves/attempt-000001.csv"
            until(lambda: curve.exists() and f",{step},nan" in curve.read_text())
        before = copies()
        file.write_text(state)
        until(lambda: copies() - before)
"""


def run(project, body, nan_at=None, torn_at=None, crashes=(), code=0, **keys):
    head = f"NAN_AT, TORN_AT, CRASHES = {nan_at}, {torn_at}, {crashes}\n"
    project.write({"train": trainer(project, head + textwrap.dedent(body) + LOOP, **keys)})
    return project.run(code=code)


def names(project, folder="checkpoints"):
    return sorted(path.name for path in (project.dir / "stages/train" / folder).glob("[!.]*"))


def test_verl_is_rolled_back_by_its_pointer(project):
    body = """
        pointer = root / "latest_checkpointed_iteration.txt"
        def load():
            if pointer.exists():
                return json.loads((root / f"global_step_{pointer.read_text()}/actor/m.pt").read_text())
        def store(step, state):
            (root / f"global_step_{step}/actor").mkdir(parents=True)
            (root / f"global_step_{step}/actor/m.pt").write_text(state)
            pointer.write_text(str(step))
    """
    run(project, body, nan_at=30)
    assert project.result() == "(20, True)"


def test_files_with_a_step_are_resumed_from_and_never_pruned_on_a_guess(project):
    body = """
        def load():
            saved = sorted(root.glob("checkpoint_*.pt"))
            assert resume == "".join(map(str, saved[-1:]))
            return saved and json.loads(saved[-1].read_text())
        def store(step, state):
            torn = (attempt, step) == (1, 30)
            (root / f"checkpoint_{step:08d}.pt").write_text(state[:5] if torn else state)
            torn and os._exit(1)
    """
    (warning,) = run(project, body, checkpoints={"keep": 1})["warnings"]
    assert "prunes no saves" in warning
    assert (resumed_from(project), project.result()) == ([None, 20], "(20, True)")
    assert (len(names(project)), names(project, "set-aside")) == (4, ["checkpoint_00000030.pt"])


def test_a_steps_files_are_rolled_back_pruned_and_held_together(project):
    body = """
        def load():
            done = sorted(root.glob("ok_*"))
            return done and json.loads((root / f"opt_{done[-1].name[3:]}.bin").read_text())
        def store(step, state):
            if (attempt, step) == (1, 30):
                (root / "net_30.bin").write_text(state)
                (root / "opt_30.bin").write_text(state)
                os._exit(1)
            for name in (f"net_{step}.bin", f"opt_{step}.bin", f"ok_{step}"):
                (root / name).write_text(state)
    """
    run(project, body, checkpoints={"pattern": "*_{step}.bin", "marker": "ok_{step}", "keep": 1})
    assert (project.result(), names(project, "set-aside")) == ("(20, True)", ["net_30.bin", "opt_30.bin"])
    assert names(project) == ["net_10.bin", "net_40.bin", "ok_10", "ok_40", "opt_10.bin", "opt_40.bin"]
    project.cli("artifacts", "pin", "train@40")
    (held,) = project.dir.glob("held/*/opt_40.bin")
    held.write_text("changed")
    assert "opt_40.bin" in project.cli("artifacts", "verify", "train@40", code=1).stdout


@pytest.mark.slow
def test_exports_beside_a_known_layout_stay_even_if_one_was_there_first(project):
    body = """
        def load():
            return resume and json.loads(json.loads(Path(resume, "state").read_text()))
        def store(step, state):
            (root / f"model_{step}.pt").write_text("weights")
            (attempt, step) == (1, 10) and committed(10)
            save(f"step-{step}", state)
    """
    run(project, body, crashes=[(1, 25), (2, 25)], code=1, limits={"repeats": 1})
    assert resumed_from(project)[:2] == [None, 20]
    project.cli("rollback", "train", "--to", "0")
    assert names(project) == ["model_10.pt", "model_20.pt"]
    project.run()
    assert project.result() == "(0, True)"


@pytest.mark.parametrize(
    ("fault", "start"),
    [({"torn_at": 30}, 20), ({"nan_at": 30}, 20), ({"torn_at": 10}, 0), ({"nan_at": 10}, 0)],
)
def test_an_overwritten_file_is_put_back(project, fault, start):
    run(project, IN_PLACE, **fault, checkpoints={"pattern": "ckpt.pt"})
    assert project.result() == f"({start}, True)"
    assert "ckpt.pt" in names(project, "set-aside")
    assert len(list(project.dir.glob("stages/train/checkpoints/.copies/*/ckpt.pt"))) == 3  # with the oldest


@pytest.mark.parametrize("marker", [None, "DONE"])
def test_an_overwritten_folder_with_files_of_two_saves_is_put_back(project, marker):
    body = """
        def load():
            states = {(root / "last" / name).read_text() for name in ("a", "b") if resume}
            assert len(states) <= 1
            return states and json.loads(states.pop())
        def store(step, state):
            before = copies()
            (root / "last").mkdir(exist_ok=True)
            for name in ("a", "b", "DONE"):
                (root / "last" / name).write_text(state)
                (attempt, step) == (1, 30) and os._exit(1)
            until(lambda: copies() - before)
    """
    run(project, body, checkpoints={"pattern": "last", "marker": marker})
    assert project.result() == "(20, True)"


def test_overwriting_from_step_0_again_and_again_is_no_progress(project):
    body = IN_PLACE + "    def load(): pass\n"
    crashes = [(attempt, 15) for attempt in range(1, 9)]
    run(project, body, crashes=crashes, code=1, checkpoints={"pattern": "ckpt.pt"}, limits={"repeats": 2})
    assert len(resumed_from(project)) <= 4


UNREADABLE = """
    def load():
        saved = sorted(root.glob(NAME.format("*")))
        return RESUMES and saved and json.loads(saved[-1].read_text())
    def store(step, state):
        until(lambda: first or RESUMES)
        (root / NAME.format(step)).parent.mkdir(exist_ok=True)
        (root / NAME.format(step)).write_text(state)
"""


@pytest.mark.parametrize(("name", "crash"), [("ckpt.pt", 25), ("step_{}/w.dat", 15), ("step_{}/w.dat", 25)])
def test_a_trainer_whose_saves_we_cannot_read_is_relaunched_to_resume_by_itself(project, name, crash):
    run(project, f"    NAME, RESUMES = {name!r}, True{UNREADABLE}", crashes=[(1, crash)])
    assert (project.result(), names(project, "set-aside")) == (f"({crash - 5}, True)", [])
    reason = project.state().history.stage("train").generations[1].unrecognised
    assert reason.startswith(name.format(10).partition("/")[0])


def test_it_is_ended_if_it_starts_from_step_0_beside_them(project):
    status = run(project, f"    NAME, RESUMES = 'ckpt.pt', False{UNREADABLE}", crashes=[(1, 25)], code=1)
    assert "It began again at step 1" in status["stages"]["train"]["reason"]
    assert resumed_from(project) == [None, None]


@pytest.mark.slow
def test_logs_and_a_torn_first_save_are_no_sign_of_a_save(project):
    body = """
        def load():
            for name in ("train.log", "metrics.json", "sample_step_1.png", "training_args.bin"):
                (root / name).write_text("x")
        def store(step, state):
            first and (root / "ckpt.pt").write_text(state[:5]) and os._exit(1)
    """
    run(project, body)
    assert project.result() == "(0, True)"
    assert project.state().history.stage("train").generations[1].unrecognised is None


def test_a_save_that_no_pattern_matches_is_noticed_while_it_trains(project):
    body = """
        print("step 1 loss 1.0")
        (root / "ckpt-7.pt").write_text("state")
        for step in range(2, 10**6):
            time.sleep(0.1)
            print(f"step {step} loss 1.0")
    """
    project.start({"train": trainer(project, body, checkpoints={"pattern": "ckpt_{step}.pt"})})
    (warning,) = project.wait(lambda: project.status()["warnings"], "a warning")
    assert "ckpt-7.pt looks like a save, and the pattern ckpt_{step}.pt does not match it" in warning
