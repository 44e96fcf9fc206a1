"""Outputs that are taken `from` the place where a script writes them."""

import os
import random
import shutil
from pathlib import Path

import pytest

from campaign.base.errors import BadInput
from campaign.chain.stage_run import StageRun
from campaign.checkpoints.whole_outputs import proves_itself_whole
from campaign.checkpoints.write_activity import WriteActivity
from campaign.job import output_places
from campaign.job.output_files import Stamp, select_files
from campaign.job.output_places import OutputPlaces
from campaign.job.outputs import staged_outputs
from campaign.journal.lease import newest_lease
from campaign.spec.load import resolve_stage
from campaign.spec.site import Site
from tests.support.plans import contents, freeze, put, taking

MODEL = {"config.json": "{}", "model.safetensors": "weights"}


class Attempt:
    """The job's part in one attempt, with the test in place of the script."""

    def __init__(self, state):
        self.run = StageRun(state, state.plans.stages["train"])
        self.lease = newest_lease(state.run.leases("train")).take_next(None, None)
        self.folder = state.run.path / self.run.version.workdir
        self.places = OutputPlaces(self.run, self.lease)
        self.output = staged_outputs(self.run.stage, self.lease)["hf"]

    def finish(self):
        return self.places.link() or self.places.copy() or contents(self.output.path)


@pytest.mark.slow
def test_a_real_job_commits_only_what_its_last_attempt_exported(project):
    script = """
        mkdir -p out/checkpoint-5 out/runs; echo x > out/checkpoint-5/optimizer.pt; echo x > out/runs/events
        echo {} > out/config.json
        case $CAMPAIGN_ATTEMPT in
          1) echo first > out/tokenizer.json; echo early > out/pytorch_model.bin; exit 1;;
          2) ;;
          *) echo final > out/model.safetensors; echo "$CAMPAIGN_OUTPUT_HF" > "$TRACE";;
        esac"""
    put(project.folder, {"train.sh": script, "out/model.safetensors": "by hand", "out/vocab.txt": "by hand"})
    project.write({"train": taking("out", command="bash train.sh")})
    status = project.run()
    stage = status["stages"]["train"]
    assert [attempt["action"] for attempt in stage["attempts"]] == ["relaunch", "relaunch", "finish"]
    assert "dates from before this attempt" in stage["attempts"][1]["reason"]
    assert "leaves out pytorch_model.bin, vocab.txt" in status["warnings"][0]
    place = Path((project.root / "trace").read_text().strip())
    assert (place / "model.safetensors").read_text() == "final\n"
    put(place, {"model.safetensors": "overwritten"})
    expected = {"config.json": "{}\n", "tokenizer.json": "first\n", "model.safetensors": "final\n"}
    assert contents(Path(stage["outputs"]["hf"])) == expected


@pytest.mark.parametrize("place", ["out/final", "../final", "ABSOLUTE", "${CAMPAIGN_CHECKPOINTS}/final"])
def test_a_rerun_takes_nothing_of_the_run_before(project, place):
    stages = {"train": taking(place.replace("ABSOLUTE", str(project.folder / "abs")))}
    first = Attempt(freeze(project, stages))
    put(first.places._places["hf"], MODEL | {"tokenizer.json": "old"})
    assert first.finish() == MODEL | {"tokenizer.json": "old"}
    again = Attempt(freeze(project, stages, rerun=["train"]))
    put(again.places._places["hf"], {"config.json": "{ }", "model.safetensors": "new"})
    assert again.finish() == {"config.json": "{ }", "model.safetensors": "new"}


@pytest.mark.parametrize("kind", ["hf-checkpoint", "directory"])
def test_a_config_written_at_the_start_does_not_make_old_weights_count(project, kind):
    state = freeze(project, {"train": taking("out", kind)})
    put(Attempt(state).folder / "out", MODEL)
    second = Attempt(state)
    put(second.folder / "out", {"config.json": "{ }", "training_args.bin": ""})
    assert "was not written: model.safetensors" in second.finish()


def test_times_are_not_compared_with_a_clock(project):
    state = freeze(project, {"train": taking("result", "file")})
    file = Attempt(state).folder / "result"
    file.write_text("from a host whose clock is ahead")
    os.utime(file, (2**32, 2**32))
    assert "was not written" in Attempt(state).finish()
    third = Attempt(state)
    file.write_text("from one that is behind")
    os.utime(file, (1, 1))
    assert third.finish() == {}
    assert third.output.path.read_text() == "from one that is behind"
    assert not third.output.path.is_symlink()


def test_a_dataset_grows_over_attempts_and_an_update(project):
    stages = {"train": taking("shards", "dataset")}
    put(Attempt(freeze(project, stages)).folder / "shards", {"0.bin": "a", "1.bin.tmp": "torn"})
    put(project.folder, {"new.py": ""})
    second = Attempt(freeze(project, stages, update=True))
    put(second.folder / "shards", {"1.bin": "b"})
    assert second.finish() == {"0.bin": "a", "1.bin": "b"}


def test_an_output_whose_commit_was_cut_short_counts_until_the_stage_changes(project):
    state = freeze(project, {"train": taking("out")})
    first = Attempt(state)
    put(first.folder / "out", MODEL)
    first.finish()
    assert Attempt(state).finish() == MODEL
    changed = freeze(project, {"train": taking("out", env={"LR": "1"})}, update=True)
    assert "was not written" in Attempt(changed).finish()


def test_an_output_that_changes_as_it_is_copied_is_not_committed(project, monkeypatch):
    attempt = Attempt(freeze(project, {"train": taking("out")}))
    put(attempt.folder / "out", MODEL)
    real = output_places.copy

    def copy_and_overwrite(source, target):
        real(source, target)
        source.write_text("another writer's")

    monkeypatch.setattr(output_places, "copy", copy_and_overwrite)
    assert "changed as it was copied" in attempt.finish()


def test_links_are_followed_but_not_in_circles(project):
    state = freeze(project, {"train": taking("out/final")})
    out = Attempt(state).folder / "out"
    put(out, {f"checkpoint-9/{name}": text for name, text in MODEL.items()} | {"extra/merges.txt": "m"})
    second = Attempt(state)
    (out / "final").symlink_to("checkpoint-9")
    for name, target in {"up": "..", "self": "self", "broken": "nowhere", "more": "../extra"}.items():
        (out / "final" / name).symlink_to(target)
    os.mkfifo(out / "final/pipe")
    assert second.finish() == MODEL | {"more/merges.txt": "m"}
    shutil.rmtree(out)
    assert contents(second.output.path) == MODEL | {"more/merges.txt": "m"}


@pytest.mark.parametrize("place", ["out", "$CAMPAIGN_CHECKPOINTS"])
def test_saves_that_an_adapter_has_linked_are_left_out(project, place):
    script = f"""
        mkdir -p out/step-5; echo 1 > out/step-5/weights; touch out/step-5/.complete
        ln -s $PWD/out/step-5 $CAMPAIGN_CHECKPOINTS/step-5; echo final > {place}/weights"""
    put(project.folder, {"train.sh": script})
    project.write({"train": taking(place, "directory", "bash train.sh")})
    assert contents(Path(project.run()["stages"]["train"]["outputs"]["hf"])) == {"weights": "final\n"}


def test_a_late_log_does_not_prove_early_weights_final(project):
    attempt = Attempt(freeze(project, {"train": taking("out")}))
    put(attempt.folder / "out", {"config.json": "{}", "log.json": "{}"})
    weights = attempt.folder / "out/model.safetensors"
    weights.write_bytes((2).to_bytes(8, "little") + b"{}")
    os.utime(weights, (100, 100))
    assert attempt.places.link() is None
    assert [proves_itself_whole(attempt.output, since) for since in (50, 200)] == [True, False]


@pytest.mark.parametrize("written", ["rows.jsonl", "rows.jsonl/part.bin"])
def test_a_growing_output_is_seen(tmp_path, written):
    activity = WriteActivity([], places=[tmp_path / "rows.jsonl"])
    put(tmp_path, {written: "x"})
    activity.poll()
    assert activity.grew_at is not None


def test_no_choice_of_files_takes_a_strangers_or_old_weights():
    names = ["config.json", "tokenizer.json", "model.safetensors", "tokens.bin", "notes.txt"]
    rng, old, new = random.Random(0), Stamp(1, 5, 5, 0), Stamp(1, 4, 4, 0)
    for _ in range(500):
        authors = {name: rng.choice(["stranger", "earlier", "now"]) for name in rng.sample(names, 4)}
        now = {name: new if author == "now" else old for name, author in authors.items()}
        earlier = {name: old for name, author in authors.items() if author == "earlier"}
        taken, _ = select_files("hf-checkpoint", now, dict.fromkeys(authors, old), earlier)
        assert all(authors[name] == "now" or (name in earlier and name.endswith(".json")) for name in taken)
        assert not taken or {name for name in authors if authors[name] == "now"} <= set(taken)


@pytest.mark.parametrize(
    ("place", "cause"),
    [
        *((place, "holds the campaign's source") for place in (".", "..", "/", "out/..", "../project")),
        ("../../../x", "more than 2 levels"),
        ("$OUT/final", "not a plain path"),
        ("out/checkpoint-*", "not a plain path"),
        ("$CAMPAIGN_CHECKPOINTS/../logs", "leads out"),
        *((place, "overlaps the run directory") for place in ("runs", "runs/demo/artifacts")),
    ],
)
def test_places_that_are_refused(project, place, cause):
    with pytest.raises(BadInput, match=cause):
        freeze(project, {"train": taking(place)})


def test_two_stages_may_not_share_an_absolute_place(project):
    with pytest.raises(BadInput, match=r"stages\.b\.outputs\.hf\.from: a and b would both take"):
        freeze(project, {"a": taking(project.root / "out"), "b": taking(project.root / "out/final")})


def test_the_python_api_takes_a_path(tmp_path):
    keys = {"command": "true", "outputs": {"hf": {"type": "hf-checkpoint", "from": Path("out/./final/")}}}
    assert resolve_stage("a", keys, Site(), {}, tmp_path).outputs["hf"].place == "out/final"
