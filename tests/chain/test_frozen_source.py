"""Jobs run what was frozen, and `--update` is the only way to change that."""

import subprocess
from pathlib import Path

import pytest

from campaign.journal.layout import RunDir
from campaign.plan.source_snapshot import SourceSnapshot
from tests.support.campaigns import toy


def put(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def script(name, **keys):
    return {"command": f'bash {name} > "$CAMPAIGN_OUTPUT_OUT"', "outputs": {"out": "file"}, **keys}


def output(status, stage):
    return Path(status["stages"][stage]["outputs"]["out"])


def test_code_is_copied_and_the_rest_is_linked(tmp_path):
    folder = tmp_path / "work" / "project"
    files = {
        "train.py": "open('../shared/x')",
        "lib/model.py": "",
        "lib/big.txt": "x" * (2 << 20),
        "ignored/x.py": "",
        ".gitignore": "ignored\n",
        "env/pyvenv.cfg": "",
        "run.log": "",
        "../shared/x": "beside",
        "../unrelated/x": "",
    }
    put(folder, files | {f"shards/{number}.txt": "" for number in range(300)})
    subprocess.run(["git", "init", "-q", folder], check=True)
    RunDir.create(folder / "runs" / "other", "other")
    run = RunDir.create(folder / "runs" / "demo", "demo")
    source = SourceSnapshot.read(folder, None, {run.path})
    assert sorted(source.hashes) == [".gitignore", "lib/model.py", "train.py"]
    copy = run.sources / source.freeze(run, "") / source.place
    assert all(
        (copy / name).is_symlink() for name in ("lib/big.txt", "ignored", "env", "shards", "runs/other")
    )
    assert (copy / "../shared/x").read_text() == "beside"
    assert not (copy / "../unrelated").exists()
    assert not (copy / "runs/demo").exists()


def test_queued_stages_run_the_frozen_copy_but_see_new_data(project):
    put(project.folder, {"late.sh": "echo frozen; cat arrived.txt"})
    project.start({"train": toy(f"--until {project.gate}"), "late": script("late.sh", after="train")})
    put(project.folder, {"late.sh": "echo edited", "arrived.txt": "data"})
    assert "source: late.sh has changed" in project.cli("run", "demo.yaml", code=2).stderr
    project.gate.touch()
    assert output(project.until_settled(), "late").read_text() == "frozen\ndata"


@pytest.mark.slow
def test_update_reruns_what_changed_and_overwrites_nothing(project):
    put(project.folder, {"a.sh": "echo $WORD", "b.sh": 'cat "$CAMPAIGN_INPUT_A"'})
    stages = {
        "a": script("a.sh", env={"WORD": "old"}),
        "b": script("b.sh", inputs={"a": "a"}),
        "c": script("a.sh"),
    }
    project.write(stages)
    before = project.run()
    project.write(stages | {"a": script("a.sh", env={"WORD": "new"}), "c": script("a.sh", walltime="2h")})
    refusal = project.cli("run", "demo.yaml", code=2).stderr
    for words in ("a: env.WORD: old -> new", "b reruns from the start, because it depends on a", "c is done"):
        assert words in refusal
    after = project.run("--update")
    assert (output(before, "b").read_text(), output(after, "b").read_text()) == ("old\n", "new\n")
    assert after["stages"]["c"]["jobs"] == before["stages"]["c"]["jobs"]


@pytest.mark.slow
def test_a_mended_script_continues_the_failed_stage_alone(project):
    put(project.folder, {"a.sh": "echo kept > scratch.txt; echo a", "b.sh": "cta scratch.txt"})
    project.write({"a": script("a.sh"), "b": script("b.sh", after="a", limits={"repeats": 1})})
    project.run(code=1)
    put(project.folder, {"b.sh": "cat scratch.txt"})
    status = project.run("--update")
    assert output(status, "b").read_text() == "kept\n"
    assert len(status["stages"]["a"]["attempts"]) == 1


@pytest.mark.slow
def test_a_running_stage_goes_on_from_its_checkpoint_with_the_new_version(project):
    project.start({"train": toy("--until /nowhere")})
    project.until_saved()
    project.write({"train": toy("--steps 1", nodes=2)})
    said = project.cli("run", "demo.yaml", "--update").stdout
    assert "train goes on from step" in said
    first, second = project.stage()["attempts"]
    assert (len(first["hosts"]), len(second["hosts"])) == (1, 2)
    assert second["resumed_from"] >= 5
