"""The real Trainer and the real protocol in this process, with the test in the job's place."""

import json
import math
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
import transformers.trainer
from transformers import EarlyStoppingCallback, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

from campaign.frameworks.hf import adapter
from campaign.frameworks.hf.adapter.unfinished_step import save_unfinished_step
from campaign.node.trainer import job as job_module
from campaign.node.trainer import link
from campaign.node.trainer import run as run_module
from campaign.node.trainer.protocol import NOT_FINISHED, ORDERED, VARIABLE, VERSION
from tests.support.cluster import require
from tests.trainers.hf_tiny import SHAPE, new_model, new_trainer, rows

pytestmark = [pytest.mark.trainers, pytest.mark.xdist_group("hf-adapter")]

OLD_RELEASE = Path(sys.prefix) / "transformers-4.56"
IS_OLD = transformers.__version__.startswith("4.")
PLAIN_TRAIN, PLAIN_EVALUATE = Trainer.train, Trainer.evaluate


class Attempts:
    """Starts attempts of one stage as its jobs would."""

    def __init__(self, root, monkeypatch):
        self.root, self.monkeypatch, self.number = root, monkeypatch, 0
        self.stop_file, self.reports = root / "stop", []
        for module in (job_module, run_module):
            monkeypatch.setattr(module, "report", lambda report: self.reports.append(report))
        monkeypatch.setattr(run_module, "MOST_STEPS_UNEXCHANGED", 1)
        monkeypatch.setenv("CAMPAIGN_STOP_FILE", str(self.stop_file))
        monkeypatch.chdir(root)

    def saves(self, stage="train"):
        folder = self.root / stage
        found = [*folder.glob("checkpoint-*"), *folder.glob(f"{ORDERED}/checkpoint-*")]
        return {int(path.name.partition("-")[2]): path for path in found if path.exists()}

    def start(self, stage="train", **settings):
        self.number += 1
        self.reports = []
        self.stop_file.unlink(missing_ok=True)
        for folder in (stage, f"attempt-{self.number}"):
            (self.root / folder).mkdir(exist_ok=True)
        saves = self.saves(stage)
        settings = {
            "version": VERSION,
            "owner": f"{stage}/1",
            "claims": str(self.root / "claims"),
            "folder": str(self.root / f"attempt-{self.number}"),
            "orders_saves": True,
        } | settings
        self.monkeypatch.setenv(VARIABLE, json.dumps(settings))
        self.monkeypatch.setenv("CAMPAIGN_CHECKPOINTS", str(self.root / stage))
        self.monkeypatch.setenv("CAMPAIGN_RESUME", str(saves[max(saves)]) if saves else "")
        self.monkeypatch.setattr(Trainer, "train", PLAIN_TRAIN)
        self.monkeypatch.setattr(Trainer, "evaluate", PLAIN_EVALUATE)
        job = job_module.TrainerJob("hf")
        with job.guard("adapt"):
            adapter.install(transformers.trainer, job)

    def train(self, make=new_trainer, *, stop_at=None, named=None, **settings):
        """One attempt. With `stop_at` it is asked to leave during that step, and must do so."""
        self.start(**settings)
        trainer = make()
        if stop_at is None:
            trainer.train(resume_from_checkpoint=named)
            return trainer
        trainer.add_callback(During(stop_at, self.stop_file.touch))
        with pytest.raises(SystemExit) as left:
            trainer.train(resume_from_checkpoint=named)
        assert (left.value.code, trainer.state.global_step) == (NOT_FINISHED, stop_at)
        return trainer

    def reported(self, kind):
        return [report for report in self.reports if report["kind"] == kind]

    def rows(self):
        return [row for report in self.reported("steps") for row in report["rows"]]

    def steps(self):
        return [step for step, _, _ in self.rows()]


class During(TrainerCallback):
    def __init__(self, step, act):
        self.step, self.act = step, act

    def on_step_begin(self, args, state, control, **kwargs):
        if state.global_step + 1 == self.step:
            self.act()


@pytest.fixture
def attempts(tmp_path, monkeypatch):
    torch.set_num_threads(1)
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGUSR1)}
    yield Attempts(tmp_path, monkeypatch)
    for number, handler in handlers.items():
        signal.signal(number, handler)


def weights(trainer):
    model = getattr(trainer, "model", trainer)
    return torch.cat([weight.detach().flatten() for weight in model.parameters()]).tolist()


def undisturbed(make=new_trainer):
    trainer = make()
    trainer.args.output_dir = "undisturbed"
    PLAIN_TRAIN(trainer)
    return trainer


def own_saves(folder="out"):
    return sorted(int(path.name.partition("-")[2]) for path in Path(folder).glob("checkpoint-*"))


def test_every_steps_loss_and_norm_are_reported_whatever_is_logged(attempts):
    attempts.train(lambda: new_trainer(logging_steps=6, eval_strategy="steps", eval_steps=12))
    logged = undisturbed(lambda: new_trainer(logging_steps=1)).state.log_history[:-1]
    assert attempts.steps() == list(range(1, 13))
    for (_, loss, norm), entry in zip(attempts.rows(), logged, strict=True):
        assert (loss, norm) == pytest.approx((entry["loss"], entry["grad_norm"]), abs=1e-4)
    [hello] = attempts.reported("hello")
    assert (hello["total"], hello["saves_in"]) == (12, os.path.abspath("out"))
    metrics = [(each["step"], name) for each in attempts.reported("metrics") for name in each["values"]]
    assert {(6, "learning_rate"), (12, "eval_loss")} < set(metrics)
    assert [phase["name"] for phase in attempts.reported("phase")] == ["evaluation", None]
    assert attempts.reports[-1] == {"kind": "finished", "step": 12}


def test_an_evaluation_after_training_is_reported_at_the_last_step(attempts):
    attempts.train(lambda: new_trainer(eval_strategy="steps", eval_steps=100)).evaluate(
        metric_key_prefix="final"
    )
    assert [each["step"] for each in attempts.reported("metrics") if "final_loss" in each["values"]] == [12]


class Spoiled(Trainer):
    def compute_loss(self, *args, **kwargs):
        return super().compute_loss(*args, **kwargs) * (math.nan if self.state.global_step == 4 else 1)


def test_a_nan_that_the_trainers_log_hides_is_reported(attempts):
    trainer = attempts.train(lambda: new_trainer(kind=Spoiled, logging_steps=1))
    assert math.isfinite(trainer.state.log_history[4]["loss"])
    assert [step for step, loss, _ in attempts.rows() if math.isnan(loss)] == list(range(5, 13))


def test_the_steps_before_a_crash_are_reported(attempts, monkeypatch):
    monkeypatch.setattr(run_module.TrainingRun, "_steps_until_exchange", lambda *_: 20)
    with pytest.raises(ZeroDivisionError):
        attempts.train(lambda: new_trainer(callbacks=[During(6, lambda: 1 / 0)]))
    assert (attempts.steps(), attempts.reported("finished")) == ([1, 2, 3, 4, 5], [])


def test_a_skipped_step_uses_up_its_batches_and_changes_nothing(attempts):
    seen = {}

    class Watched(Spoiled):
        def get_batch_samples(self, *args):
            batches, count = super().get_batch_samples(*args)
            moments = [state["exp_avg"].sum().item() for state in self.optimizer.state.values()]
            rate = self.lr_scheduler.get_last_lr()
            seen[self.state.global_step + 1] = (str(batches), rate), (weights(self), moments)
            return batches, count

    undisturbed(lambda: new_trainer(kind=Watched))
    data_and_rates = [before[0] for before in seen.values()]
    trainer = attempts.train(lambda: new_trainer(kind=Watched), skip=[[5, 6]])
    assert [before[0] for before in seen.values()] == data_and_rates
    assert seen[4][1] != seen[5][1] == seen[6][1] == seen[7][1] != seen[8][1]
    assert all(map(math.isfinite, weights(trainer)))
    assert [step for step, loss, _ in attempts.rows() if loss is None] == [5, 6]


def test_a_loss_scalers_overflow_is_no_divergence_and_it_survives_a_skip(attempts):
    def make():
        trainer = new_trainer()
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu")
        trainer.accelerator.unscale_gradients = lambda: trainer.accelerator.scaler.unscale_(
            trainer.optimizer.optimizer
        )
        overflow = trainer.model.lm_head.weight.register_hook
        overflow(lambda gradient: gradient * (math.inf if trainer.state.global_step == 2 else 1))
        return trainer

    attempts.train(make, skip=[[6, 6]])
    assert [step for step, _, norm in attempts.rows() if norm is None] == [3, 6]


@pytest.mark.parametrize("workers", [0, 1])
def test_stops_in_an_epoch_and_at_its_end_leave_the_weights_of_an_undisturbed_run(attempts, workers):
    def make():
        return new_trainer(dataloader_num_workers=workers)

    steps = []
    for stop_at in (1, 4, 7, None):
        trainer = attempts.train(make, stop_at=stop_at)
        steps += attempts.steps()
    assert steps == list(range(1, 13))
    assert weights(trainer) == weights(undisturbed(make))
    assert own_saves() == []


class Stream(torch.utils.data.IterableDataset):
    """Five steps a pass, in another order on each."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(rows(20)[self.epoch :] + rows(20)[: self.epoch])


def test_data_of_unknown_length_is_resumed_in_any_pass(attempts):
    def make():
        return new_trainer(data=Stream(), max_steps=19, model=new_model(attention_dropout=0))

    for stop_at in (3, 5, 7, 8, 10, 16, None):
        trainer = attempts.train(make, stop_at=stop_at)
    alone = undisturbed(make)
    assert (trainer.state.global_step, trainer.state.epoch) == (19, pytest.approx(alone.state.epoch))
    assert weights(trainer) == weights(alone)


@pytest.mark.parametrize("last", [10, 12])
def test_a_resume_at_the_last_step_trains_no_further(attempts, last):
    def make():
        return new_trainer(max_steps=last, save_strategy="epoch", lr_scheduler_type="constant")

    first, again = attempts.train(make), attempts.train(make)
    assert (attempts.steps(), attempts.reported("saved")) == ([], [])
    assert attempts.reported("finished") == [{"kind": "finished", "step": last}]
    assert weights(again) == weights(first)


class SaveLog(TrainerCallback):
    def __init__(self):
        self.steps = []

    def on_save(self, args, state, control, **kwargs):
        assert Path(args.output_dir, f"checkpoint-{state.global_step}", "trainer_state.json").exists()
        self.steps.append(state.global_step)


@pytest.mark.parametrize(
    "settings",
    [
        {"save_strategy": "steps", "save_steps": 3, "save_total_limit": 2},
        {"save_strategy": "epoch", "eval_strategy": "epoch", "load_best_model_at_end": True},
        {"save_strategy": "best", "eval_strategy": "steps", "eval_steps": 3, "metric_for_best_model": "loss"},
        {"save_strategy": "steps", "save_steps": 3, "save_only_model": True},
        {
            "save_strategy": "steps",
            "eval_strategy": "steps",
            "save_steps": 2,
            "eval_steps": 1,
            "save_total_limit": 1,
            "load_best_model_at_end": True,
            "greater_is_better": True,
            "warmup_steps": 0,
        },
    ],
    ids=["limit", "epoch", "best", "only-model", "best-is-not-saved"],
)
def test_the_scripts_own_saves_are_those_of_an_undisturbed_run(attempts, settings):
    ours, theirs = SaveLog(), SaveLog()
    for stop_at in (1, 4, 6, 11, None):
        trainer = attempts.train(lambda: new_trainer(callbacks=[ours], **settings), stop_at=stop_at)
    alone = undisturbed(lambda: new_trainer(callbacks=[theirs], **settings))
    assert (ours.steps, own_saves()) == (theirs.steps, own_saves("undisturbed"))
    best = alone.state.best_model_checkpoint
    assert trainer.state.best_model_checkpoint == (best and best.replace("undisturbed", "out"))
    assert weights(trainer) == weights(alone)
    assert all((path / "optimizer.pt").exists() for path in attempts.saves().values())


def test_an_ordered_save_is_not_pushed_to_the_hub(attempts):
    pushed = []

    class Offline(Trainer):
        def init_hf_repo(self, *args, **kwargs):
            self.push_in_progress = None

        def _push_from_checkpoint(self, folder):
            pushed.append(folder)

    for stop_at in (3, None):
        attempts.train(
            lambda: new_trainer(kind=Offline, push_to_hub=True, save_strategy="steps", save_steps=6),
            stop_at=stop_at,
        )
    assert pushed == ["out/checkpoint-6", "out/checkpoint-12"]


def test_early_stopping_keeps_count_across_jobs(attempts):
    def make():
        return new_trainer(
            callbacks=[EarlyStoppingCallback(3)],
            eval_strategy="steps",
            eval_steps=2,
            metric_for_best_model="loss",
            greater_is_better=True,
        )

    last = undisturbed(make).state.global_step
    assert 5 < last < 12
    for stop_at in (5, last, None):
        attempts.train(make, stop_at=stop_at)
    assert (attempts.steps(), attempts.reported("finished")[0]["step"]) == ([], last)


@pytest.mark.parametrize(
    ("named", "first_step"),
    [(lambda: True, 8), (lambda: get_last_checkpoint("out"), 8), (lambda: Path("out/checkpoint-3"), 4)],
    ids=["true", "last", "fixed"],
)
def test_a_script_that_asks_for_the_newest_gets_ours_and_a_fixed_path_stands(attempts, named, first_step):
    def make():
        return new_trainer(save_strategy="steps", save_steps=3)

    attempts.train(make, stop_at=7, named=True)  # with nothing to resume from, the Trainer would raise
    attempts.train(make, named=named())
    assert attempts.steps() == list(range(first_step, 13))


def test_one_rank_is_told_why_it_cannot_save_on_failure_but_only_if_it_has_asked(attempts, monkeypatch):
    monkeypatch.setattr(link, "report", lambda report: attempts.reports.append(report))
    for wish, expected in (
        ("auto", []),
        ("always", ["Saving on failure is off, as there is only one rank."]),
    ):
        attempts.train(stage=wish, on_failure=wish)
        warnings = (each for each in attempts.reports if each.get("topic") == "save on failure")
        assert [each["text"] for each in warnings] == expected
        assert attempts.steps()[-1] == 12
        assert not any("save-on-failure" in each.get("can", ()) for each in attempts.reports)


def test_a_step_that_had_stopped_training_is_evaluated_on_resume_and_none_follows(attempts):
    attempts.train(stop_at=5)
    left = {"flags": ["should_evaluate"], "ends_epoch": True, "stops": True}
    save_unfinished_step(attempts.saves()[5], left, loss=1.0)
    state = attempts.train().state
    assert state.global_step == 5
    assert [row["step"] for row in state.log_history if "eval_loss" in row] == [5]


def test_two_stages_that_save_to_one_folder_are_kept_apart(attempts):
    def make():
        return new_trainer(save_strategy="steps", save_steps=3, save_total_limit=1, callbacks=[SaveLog()])

    attempts.train(make, stop_at=7)
    other = attempts.train(make, stage="other", named=True)
    assert attempts.steps()[0] == 1
    assert (own_saves(), own_saves("other"), other.args.output_dir) == ([6], [12], "out")


def test_the_saves_of_a_run_from_before_the_stage_are_left_alone_and_told_of(attempts, monkeypatch):
    monkeypatch.setattr(link, "report", lambda report: attempts.reports.append(report))

    def make():
        return new_trainer(save_strategy="steps", save_steps=3, save_total_limit=1)

    PLAIN_TRAIN(make())
    before = {path: path.stat().st_mtime_ns for path in Path("out").rglob("*")}
    attempts.train(make, stop_at=7)
    (warning,) = attempts.reported("warning")
    assert "out holds checkpoints of an earlier run" in warning["text"]
    attempts.train(make)
    assert attempts.steps() == list(range(8, 13))
    assert {path: path.stat().st_mtime_ns for path in Path("out").rglob("*")} == before


@pytest.mark.skipif(not hasattr(TrainingArguments, "enable_jit_checkpoint"), reason="it came with version 5")
def test_sigterm_does_not_also_start_a_just_in_time_checkpoint(attempts, monkeypatch):
    from transformers.trainer_jit_checkpoint import CheckpointManager

    monkeypatch.setattr(CheckpointManager, "_sigterm_handler", lambda self, *_: self._enable_checkpoint())
    attempts.start()
    terminate = During(5, lambda: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit):
        new_trainer(enable_jit_checkpoint=True, callbacks=[terminate]).train()
    assert (list(attempts.saves()), own_saves()) == ([5], [])


def test_the_search_for_a_batch_size_is_followed_and_its_result_resumed(attempts):
    class Small(Trainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            if len(inputs["labels"]) > 2:
                raise RuntimeError("CUDA out of memory.")
            return super().compute_loss(model, inputs, *args, **kwargs)

    def make():
        return new_trainer(kind=Small, auto_find_batch_size=True, per_device_train_batch_size=4)

    attempts.train(make, stop_at=5)
    handler = signal.getsignal(signal.SIGTERM)
    assert attempts.steps() == [1, 2, 3, 4, 5]
    attempts.train(make)
    assert (attempts.steps(), len(attempts.reported("hello"))) == (list(range(6, 13)), 1)
    assert signal.getsignal(signal.SIGTERM) == handler


def test_a_trial_of_a_hyperparameter_search_is_left_alone(attempts, monkeypatch):
    monkeypatch.setattr("transformers.integrations.hp_params", dict)  # in place of a search library
    attempts.train(stop_at=5)
    attempts.start()
    trainer = new_trainer()
    trainer.train(trial={"learning_rate": 1e-2})
    assert [report["kind"] for report in attempts.reports] == ["aside"]
    assert weights(trainer) == weights(undisturbed())


def test_ranks_that_each_train_on_their_own_are_left_alone(attempts, monkeypatch):
    attempts.start()
    trainer = new_trainer(max_steps=1)
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    trainer.train()
    [aside] = attempts.reports
    assert "each rank trains on its own" in aside["why"]


def lora(seed=0):
    peft = pytest.importorskip("peft", exc_type=ImportError)
    model = new_model()
    torch.manual_seed(seed)
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))


def experts(seed=0):
    torch.manual_seed(seed)
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**SHAPE, num_local_experts=2))


def tied(seed=0):
    return new_model(seed, tie_word_embeddings=True)


@pytest.mark.parametrize("model", [tied, lora, experts])
def test_a_checkpoint_is_resumed_and_branched_from(attempts, model):
    def make():
        return new_trainer(model=model())

    parent = weights(attempts.train(make, stop_at=5))
    assert weights(attempts.train(make)) == weights(undisturbed(make))

    attempts.start("branch", start_from=str(attempts.saves()[5]))
    at_first_step = []
    branch = new_trainer(model=model(seed=1))
    branch.add_callback(During(1, lambda: at_first_step.extend(weights(branch))))
    branch.train()
    assert (at_first_step, attempts.steps()[0]) == (parent, 1)


@pytest.mark.parametrize(
    ("parent", "child", "why"),
    [
        (lora, new_model, "the model has no adapter"),
        (new_model, lora, "as its base model"),
        (lambda: new_model(num_hidden_layers=2), new_model, "the model has no model.layers.1"),
        (new_model, lambda: new_model(num_hidden_layers=2), "they lack model.layers.1"),
    ],
    ids=["adapter", "base", "deeper", "shallower"],
)
def test_a_branch_whose_parent_does_not_fit_fails_before_it_trains(attempts, parent, child, why):
    parent().save_pretrained("parent")
    with pytest.raises(RuntimeError, match=why):
        attempts.train(lambda: new_trainer(model=child()), start_from="parent")
    assert attempts.steps() == []


def test_a_trainer_that_lacks_a_method_trains_as_before(attempts, monkeypatch):
    method = Trainer._maybe_log_save_evaluate
    monkeypatch.setattr(Trainer, "_maybe_log_save_evaluate", lambda *args, **more: method(*args, **more))
    trainer = attempts.train()
    [aside] = attempts.reports
    assert "no method _maybe_log_save_evaluate(tr_loss, grad_norm)" in aside["why"]
    assert weights(trainer) == weights(undisturbed())


@pytest.mark.parametrize(
    "place",
    [
        "training.FollowedTraining.__init__",
        "training.TrainingStart",
        "training.FollowedTraining._read_step",
        "resuming.TrainingStart._script_choice",
    ],
)
def test_an_error_inside_the_adapter_leaves_training_as_before(attempts, monkeypatch, capfd, place):
    monkeypatch.setattr(f"{adapter.__name__}.{place}", lambda *args: 1 / 0)
    trainer = attempts.train(lambda: new_trainer(save_strategy="steps", save_steps=6))
    assert capfd.readouterr().err.count("steps aside") == 1
    assert (weights(trainer), own_saves()) == (weights(undisturbed()), [6, 12])


def test_an_ordered_save_that_fails_leaves_training_as_before(attempts, capfd):
    class Full(Trainer):
        def _save_rng_state(self, folder):
            raise OSError("No space left on device")

    trainer = attempts.train(lambda: new_trainer(kind=Full, callbacks=[During(5, attempts.stop_file.touch)]))
    assert "checkpoint-5 was not saved" in capfd.readouterr().err
    assert (attempts.saves(), trainer.args.output_dir) == ({}, "out")
    assert weights(trainer) == weights(undisturbed())


def test_the_trainer_is_left_as_it_was(attempts):
    trainer = attempts.train(skip=[[12, 12]])
    assert [name for name in vars(trainer) if callable(getattr(Trainer, name, None))] == []
    assert not any(adapter.__name__ in type(each).__module__ for each in trainer.callback_handler.callbacks)


@pytest.mark.skipif(IS_OLD, reason="this is that run")
@pytest.mark.timeout(1200)
def test_all_of_this_holds_on_transformers_4_56():
    require(OLD_RELEASE.exists(), "`make setup` installs transformers 4.56 beside the current one")
    command = [
        sys.executable,
        "-m",
        "pytest",
        __file__,
        "-q",
        "-p",
        "no:cacheprovider",
        "-p",
        "no:huggingface_hub",
    ]
    env = os.environ | {"PYTHONPATH": str(OLD_RELEASE)}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    assert "this is that run" in done.stdout
