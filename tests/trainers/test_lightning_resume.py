"""The Lightning adapter and the trainer protocol in one process, where a resume takes milliseconds."""

import importlib
import json
import logging
import os
import random
import signal
from argparse import Namespace
from pathlib import Path
from unittest import mock

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, LearningRateFinder, ModelCheckpoint
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.plugins import AsyncCheckpointIO, MixedPrecision
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader, Dataset, IterableDataset

from campaign.frameworks.lightning import adapter
from campaign.frameworks.lightning.adapter import batches, readings
from campaign.node.trainer import job as job_module
from campaign.node.trainer import protocol, run

pytestmark = [pytest.mark.trainers, pytest.mark.filterwarnings("ignore")]


class Rows(Dataset):
    def __init__(self, count=10, noise=0.0):
        self.count, self.noise, self.read = count, noise, 0

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.read += 1
        row = torch.sin(torch.arange(4.0) * (index + 1))
        return row + self.noise * torch.rand(4) if self.noise else row


class Stream(IterableDataset):
    def __iter__(self):
        return (Rows()[index] for index in random.sample(range(10), 10))


class KeepsItsPlace:
    def __init__(self):
        self.epoch = self.taken = 0

    def __iter__(self):
        while self.taken < 5:
            self.taken += 1
            yield Rows()[5 * self.epoch + self.taken][None]
        self.epoch, self.taken = self.epoch + 1, 0

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


class Killed(BaseException):
    pass


def model_class(package):
    class Model(package.LightningModule):
        def __init__(self, loader=None, schedule="step", interval="epoch"):
            super().__init__()
            layers = torch.nn.Linear(4, 8), torch.nn.Dropout(0.3), torch.nn.Linear(8, 4)
            self.net, self.lr, self.batch_size = torch.nn.Sequential(*layers), 0.05, 2
            self.loader, self.schedule, self.interval = loader, schedule, interval
            self.losses, self.exported = [], False
            self.hparams["options"] = Namespace(refused_by="weights_only")

        def train_dataloader(self):
            return self.loader() if self.loader else DataLoader(Rows(), self.batch_size, shuffle=True)

        def val_dataloader(self):
            return DataLoader(Rows(2), 2)

        def loss(self, batch):
            return (self.net(batch) - batch).square().mean()

        def on_train_epoch_start(self):
            self.epoch_began = True

        def training_step(self, batch):
            self.losses.append(loss := self.loss(batch))
            self.log("train_loss", loss)
            return loss

        def on_train_epoch_end(self):
            assert self.epoch_began
            torch.stack(self.losses)  # as Lightning's manual has it; it fails on an empty list
            self.losses.clear()

        def validation_step(self, batch):
            self.log("val_loss", self.loss(batch))
            self.log("worse", float(self.global_step))

        def on_train_end(self):
            self.exported = True

        def configure_optimizers(self):
            optimizer, schedules = torch.optim.Adam(self.parameters(), self.lr), torch.optim.lr_scheduler
            if self.schedule == "plateau":
                scheduler = schedules.ReduceLROnPlateau(optimizer, patience=0, factor=0.5)
                config = {"monitor": "worse", "interval": self.interval, "strict": False}
            elif self.schedule == "cycle":
                steps = self.trainer.estimated_stepping_batches
                scheduler, config = schedules.OneCycleLR(optimizer, 0.1, steps), {"interval": "step"}
            else:
                scheduler, config = schedules.StepLR(optimizer, 1, 0.9), {"interval": self.interval}
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, **config}}

    return Model


Model = model_class(pl)


class TwoOptimizers(Model):
    def __init__(self, counted=True):
        super().__init__()
        self.automatic_optimization, self.counted = False, counted

    def training_step(self, batch):
        for optimizer in self.optimizers(use_pl_optimizer=self.counted):
            optimizer.zero_grad()
            self.manual_backward(loss := self.loss(batch))
            optimizer.step()
        self.losses.append(loss)
        self.log("train_loss", loss)

    def configure_optimizers(self):
        return [torch.optim.Adam(self.net[layer].parameters(), 0.05) for layer in (0, 2)]


class Averaging(Model):
    def on_train_batch_end(self, *_):
        with torch.no_grad():
            self.net[0].bias.mul_(0.9)


class LowersItsRate(Model):
    def on_train_epoch_start(self):
        super().on_train_epoch_start()
        self.trainer.optimizers[0].param_groups[0]["lr"] *= 0.5


class Stage:
    """Plays the job: each `attempt` resumes from the newest checkpoint that the stage has."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.monkeypatch, self.attempts, self.reports = folder, monkeypatch, 0, []
        self.job, self.settings = job_module.TrainerJob("lightning"), {}
        monkeypatch.setattr(run, "report", self.reports.append)
        monkeypatch.setattr(run, "MOST_STEPS_UNEXCHANGED", 1)
        monkeypatch.setenv("CAMPAIGN_CHECKPOINTS", str(folder / "stage"))
        monkeypatch.chdir(folder)

    def install(self, package=pl):
        wrap = adapter._wrap

        def wrap_for_this_test(owner, name, wrapper):
            self.monkeypatch.setattr(owner, name, vars(owner)[name])
            wrap(owner, name, wrapper)

        with self.monkeypatch.context() as patch:
            patch.setattr(adapter, "_wrap", wrap_for_this_test)
            adapter.install(package, self.job)

    def saves(self):
        return {int(path.stem[5:]): path for path in self.folder.glob("stage/**/step=*.ckpt")}

    def reported(self, kind):
        return [report for report in self.reports if report["kind"] == kind]

    def steps(self):
        return [row[0] for report in self.reported("steps") for row in report["rows"]]

    def attempt(self, script, before_batch=lambda: None):
        """The script's result, or None if it has left or was killed."""
        self.attempts += 1
        folder, saves = self.folder / f"attempt-{self.attempts}", self.saves()
        folder.mkdir()
        (self.folder / "stage").mkdir(exist_ok=True)
        settings = {"version": protocol.VERSION, "owner": "train/1", "claims": str(self.folder / "claims")}
        settings |= {"folder": str(folder), "orders_saves": True, **self.settings}
        self.stop_file = folder / "stop"
        self.monkeypatch.setenv(protocol.VARIABLE, json.dumps(settings))
        self.monkeypatch.setenv("CAMPAIGN_STOP_FILE", str(self.stop_file))
        self.monkeypatch.setenv("CAMPAIGN_RESUME", str(saves[max(saves)]) if saves else "")
        try:
            return script(before_batch)
        except SystemExit as leaving:
            if leaving.code != 75:
                raise
        except Killed:
            pass

    def stop_at_every_step(self, script):
        for _ in range(40):
            if result := self.attempt(script, lambda: self.stop_file.touch()):
                return result
        pytest.fail("it never ended")

    def kill_after(self, batches, script):
        left = iter(range(batches))

        def count():
            if next(left, None) is None:
                raise Killed

        return self.attempt(script, count)


@pytest.fixture
def stage(tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.ERROR, "lightning.pytorch.utilities.rank_zero")
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGUSR1)}
    with mock.patch.dict(os.environ):  # `seed_everything` leaves its seed there for every later Trainer
        yield Stage(tmp_path, monkeypatch)
    for number, handler in handlers.items():
        signal.signal(number, handler)


def script(model=Model, callbacks=list, package=pl, before_fit=None, ckpt_path=None, **options):
    def main(before_batch=lambda: None):
        torch.manual_seed(0)
        random.seed(0)
        hook = package.callbacks.LambdaCallback(on_train_batch_start=lambda *_: before_batch())
        quiet = {"enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
        defaults = {"max_epochs": 3, "logger": package.loggers.CSVLogger(".")}
        trainer = package.Trainer(callbacks=[hook, *callbacks()], **(quiet | defaults | options))
        module = model()
        if before_fit:
            before_fit(trainer, module)
        trainer.fit(module, ckpt_path=ckpt_path)
        return trainer

    return main


def outcome(trainer):
    module = trainer.lightning_module
    weights = [weight.tolist() for weight in module.parameters()]
    rates = [optimizer.param_groups[0]["lr"] for optimizer in trainer.optimizers]
    return weights, rates, trainer.global_step, trainer.current_epoch, module.exported


def undisturbed(stage, main):
    (stage.folder / "alone").mkdir()
    with stage.monkeypatch.context() as patch:
        patch.chdir(stage.folder / "alone")
        return main()


def loading(**options):
    return lambda: Model(lambda: DataLoader(Rows(noise=0.1), 2, shuffle=True, **options))


def saving_every(steps, **options):
    return lambda: [ModelCheckpoint(every_n_train_steps=steps, **options)]


def with_own_generator():
    loader = DataLoader(Rows(), 2, shuffle=True, generator=torch.Generator().manual_seed(3))
    return Model(lambda: loader)


def with_a_scaler(*hook):
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20)
    return script(plugins=[MixedPrecision("16-mixed", "cpu", scaler)], max_epochs=2)(*hook)


SCRIPTS = {
    "default": script(),
    "no validation": script(limit_val_batches=0),
    "max_steps": script(max_epochs=-1, max_steps=12),
    "accumulation": script(accumulate_grad_batches=2, callbacks=saving_every(2)),
    "validation in mid-epoch": script(lambda: Model(None, "plateau", "step"), val_check_interval=2),
    "validation every other epoch": script(check_val_every_n_epoch=2),
    "plateau": script(lambda: Model(None, "plateau")),
    "one cycle": script(lambda: Model(None, "cycle")),
    "early stop": script(callbacks=lambda: [EarlyStopping("worse", patience=1)], max_epochs=9),
    "early stop in mid-epoch": script(callbacks=lambda: [EarlyStopping("worse")], val_check_interval=2),
    "saves by step": script(callbacks=saving_every(1, save_last=True), val_check_interval=2),
    "saves weights only": script(callbacks=saving_every(2, save_weights_only=True)),
    "saves in the background": lambda *hook: script(plugins=[AsyncCheckpointIO()])(*hook),
    "hook after the save": script(Averaging, callbacks=saving_every(2)),
    "rate lowered at an epoch's start": script(LowersItsRate),
    "augmentation": script(loading()),
    "workers": script(loading(num_workers=1), max_epochs=2),
    "own generator": script(with_own_generator),
    "loaders made anew": script(
        lambda: Model(lambda: DataLoader(torch.rand(10, 4), 2)), reload_dataloaders_every_n_epochs=1
    ),
    "stream": script(lambda: Model(lambda: DataLoader(Stream(), 2))),
    "loader that keeps its place": script(lambda: Model(KeepsItsPlace)),
    "two optimizers": script(TwoOptimizers, callbacks=saving_every(4)),
    "optimizers that bypass global_step": script(lambda: TwoOptimizers(counted=False)),
    "fp16 with steps that the scaler leaves out": with_a_scaler,
    "last": script(callbacks=lambda: [ModelCheckpoint("out", save_last=True)], ckpt_path="last"),
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_stop_at_every_step_repeats_none_and_changes_nothing(stage, name):
    expected = outcome(undisturbed(stage, SCRIPTS[name]))
    stage.install()
    assert outcome(stage.stop_at_every_step(SCRIPTS[name])) == expected
    steps = stage.steps()
    assert steps == sorted(set(steps))
    assert stage.attempts >= len(steps) > 5
    assert not stage.job.aside


@pytest.mark.parametrize(
    "name",
    [
        *("default", "max_steps", "accumulation", "validation in mid-epoch", "plateau", "early stop"),
        *("saves by step", "hook after the save", "stream", "loader that keeps its place", "two optimizers"),
        *("last", "loaders made anew"),
    ],
)
def test_it_goes_on_exactly_from_the_scripts_own_saves(stage, name):
    expected = outcome(undisturbed(stage, SCRIPTS[name]))
    stage.install()
    results = (stage.kill_after(6, SCRIPTS[name]) for _ in range(9))
    assert outcome(next(filter(None, results))) == expected
    assert stage.attempts > 1
    assert not stage.job.aside


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_far_into_an_epoch_the_batches_before_are_not_loaded(stage, options):
    stage.monkeypatch.setattr(batches, "MOST_BATCHES_READ_AGAIN", 1)
    rows = Rows()
    main = script(lambda: Model(lambda: DataLoader(rows, 2, shuffle=True, **options)), max_epochs=2)
    expected = outcome(undisturbed(stage, main))
    stage.install()
    rows.read = 0
    assert outcome(stage.stop_at_every_step(main)) == expected
    assert rows.read <= 2 * (10 + 8)  # each resume in mid-epoch loads one batch again


def test_the_older_package_name(stage):
    package = importlib.import_module("pytorch_lightning")
    main = script(model_class(package), package=package, max_epochs=2)
    expected = outcome(undisturbed(stage, main))
    stage.install(package)
    assert outcome(stage.stop_at_every_step(main)) == expected
    assert stage.attempts == 10


@pytest.mark.parametrize(
    ("options", "total", "last"),
    [
        ({}, 15, 15),
        ({"accumulate_grad_batches": 2}, 9, 9),
        ({"max_steps": 7}, 7, 7),
        ({"max_steps": 99}, 15, 15),
        ({"max_epochs": None, "callbacks": lambda: [EarlyStopping("worse", patience=1)]}, 5000, 10),
        ({"model": lambda: Model(lambda: DataLoader(Stream(), 2))}, None, 15),
        ({"model": TwoOptimizers}, None, 30),
    ],
)
def test_it_reports_the_total_each_steps_loss_and_the_end(stage, options, total, last):
    stage.install()
    stage.attempt(script(**options))
    assert [hello["total"] for hello in stage.reported("hello")] == [total]
    assert [report["step"] for report in stage.reported("finished")] == [last] == stage.steps()[-1:]
    rows = [row for report in stage.reported("steps") for row in report["rows"]]
    assert all(0 < loss < 2 for _, loss, _ in rows)
    assert rows[0][2] > 0
    assert {"evaluation", "save"} < {report["name"] for report in stage.reported("phase")}
    reported = stage.reported("metrics")
    trained, validated = (
        [each["step"] for each in reported if name in each["values"]] for name in ("train_loss", "val_loss")
    )
    evaluations = [report["name"] for report in stage.reported("phase")].count("evaluation")
    assert trained
    assert len(validated) == evaluations, "an old validation loss is not reported again"


def test_the_scripts_saves_are_those_of_an_undisturbed_run(stage):
    def callbacks():
        best = ModelCheckpoint(monitor="worse", save_top_k=2, save_last=True)
        return [best, ModelCheckpoint(filename="newest-{step}")]

    def saves(trainer):
        paths = (
            os.path.relpath(path, stage.folder).removeprefix("alone/")
            for callback in trainer.checkpoint_callbacks
            for path in (callback.best_model_path, *Path(callback.dirpath).absolute().iterdir())
        )
        return sorted(paths)

    with stage.monkeypatch.context() as patch:
        (stage.folder / "alone").mkdir()
        patch.chdir(stage.folder / "alone")
        expected = saves(script(callbacks=callbacks)())
    stage.install()
    assert saves(stage.stop_at_every_step(script(callbacks=callbacks))) == expected
    assert len(list(stage.folder.glob("lightning_logs/*/checkpoints"))) == 1


def test_the_stage_keeps_a_save_that_top_k_deletes_and_writes_it_once(stage):
    stage.install()
    trainer = stage.attempt(script())
    assert sorted(stage.saves()) == [5, 10, 15]
    assert os.listdir(trainer.checkpoint_callback.dirpath) == ["epoch=2-step=15.ckpt"]
    assert stage.saves()[15].samefile(trainer.checkpoint_callback.best_model_path)


def test_saves_that_the_script_keeps_are_linked_outside_the_stages_retention(stage):
    main = script(callbacks=lambda: [ModelCheckpoint(save_top_k=-1)])
    expected = outcome(undisturbed(stage, main))
    stage.install()
    assert outcome(stage.stop_at_every_step(main)) == expected
    assert sorted(step for step, path in stage.saves().items() if path.is_symlink()) == [5, 10, 15]


def test_a_resume_at_the_last_step_trains_nothing_and_runs_the_closing_hooks(stage):
    stage.install()
    first = outcome(stage.attempt(script()))
    assert outcome(stage.attempt(script())) == first
    assert (len(stage.steps()), len(stage.reported("finished"))) == (15, 2)


def test_a_checkpoint_that_the_script_names_is_not_overruled(stage):
    stage.install()
    stage.attempt(script(callbacks=lambda: [ModelCheckpoint("out", save_top_k=-1)]))
    with torch.serialization.safe_globals([Namespace]):
        for name in ("epoch=0-step=5.ckpt", "epoch=1-step=10.ckpt"):
            stage.attempt(script(ckpt_path=f"out/{name}"))
    assert [hello["step"] for hello in stage.reported("hello")] == [0, 5, 10]


def test_two_stages_with_one_dirpath_are_kept_apart(stage):
    stage.install()
    stage.attempt(SCRIPTS["last"])
    theirs = {path: path.read_bytes() for path in stage.folder.glob("out/*")}
    (stage.folder / "stage").rename(stage.folder / "other")
    stage.settings["owner"] = "second/1"
    stage.attempt(SCRIPTS["last"])
    assert [hello["step"] for hello in stage.reported("hello")] == [0, 0]
    assert {path: path.read_bytes() for path in stage.folder.glob("out/*")} == theirs


class ForTheCommandLine(Model):
    def __init__(self):
        super().__init__()
        self.hparams.clear()


def test_lightning_cli_starts_again_beside_its_own_config_and_no_other(stage):
    pytest.importorskip("jsonargparse")

    def main(before_batch=lambda: None, seed=1):
        hook = pl.callbacks.LambdaCallback(on_train_batch_start=lambda *_: before_batch())
        flags = ["fit", f"--seed_everything={seed}", "--trainer.max_epochs=1", "--trainer.logger=false"]
        return LightningCLI(ForTheCommandLine, args=flags, trainer_defaults={"callbacks": [hook]}).trainer

    expected = outcome(undisturbed(stage, main))
    stage.install()
    stage.kill_after(1, main)
    stage.monkeypatch.setenv("CAMPAIGN_ATTEMPT", "2")
    with pytest.raises(RuntimeError, match="to NOT exist"):
        stage.attempt(lambda _: main(seed=2))
    assert outcome(stage.stop_at_every_step(main)) == expected


def tune(trainer, module):
    Tuner(trainer).scale_batch_size(module, max_trials=1, max_val=2)
    Tuner(trainer).lr_find(module, num_training=4, update_attr=False)
    pl.Trainer(fast_dev_run=True, enable_progress_bar=False, accelerator="cpu").fit(Model())


@pytest.mark.parametrize(
    "options",
    [{"before_fit": tune}, {"callbacks": lambda: [LearningRateFinder(num_training_steps=4)]}],
    ids=["Tuner and fast_dev_run", "LearningRateFinder"],
)
def test_trials_are_not_the_training(stage, options):
    main = script(max_epochs=2, **options)
    with torch.serialization.safe_globals([Namespace]):
        expected = outcome(undisturbed(stage, main))
        stage.install()
        stage.settings["save_at"] = [7]
        assert stage.attempt(lambda _: main(lambda: stage.saves().get(7) and kill())) is None
        assert outcome(stage.attempt(main)) == expected
    assert [(hello["run"], hello["step"]) for hello in stage.reported("hello")] == [(1, 0), (1, 7)]


def kill():
    raise Killed


def test_a_skipped_step_takes_its_batches_and_changes_nothing(stage):
    def watch():
        def note(trainer, module, outputs, batch, index):
            optimizer = trainer.optimizers[0].state_dict()["state"]
            seen.append((outputs["loss"], repr((list(module.parameters()), optimizer))))

        return [pl.callbacks.LambdaCallback(on_train_batch_end=note)]

    seen = []
    stage.install()
    stage.settings["skip"] = [[2, 2]]
    trainer = stage.attempt(script(callbacks=watch, accumulate_grad_batches=2, max_epochs=1))
    assert (trainer.global_step, len(seen)) == (3, 5)
    assert seen[1][1] == seen[3][1] != seen[4][1]
    assert [report["rows"][0][1] is None for report in stage.reported("steps")] == [False, True, False]


@pytest.mark.parametrize("kind", ["checkpoint", "folder with a state dict"])
def test_a_branch_starts_with_the_parents_weights_and_nothing_else(stage, kind):
    stage.install()
    parent = stage.attempt(script()).lightning_module
    source = (stage.folder / "stage").rename(stage.folder / "parent") / "_ordered/step=15.ckpt"
    if kind != "checkpoint":
        source = source.parents[1]
        torch.save(parent.state_dict(), source / "weights.pt")
    stage.settings["start_from"] = str(source)
    trainer = stage.attempt(script(max_steps=0))
    assert outcome(trainer)[:3] == (outcome(parent.trainer)[0], [0.05], 0)


def test_a_branch_with_no_weights_to_load_fails(stage):
    stage.install()
    stage.settings["start_from"] = str(stage.folder)
    with pytest.raises(ValueError, match="cannot start from"):
        stage.attempt(script())


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_under_slurm_a_signal_saves_with_no_requeue_and_no_hpc_ckpt_is_loaded(stage, number):
    requeues = []
    stage.monkeypatch.setattr("lightning.pytorch.trainer.connectors.signal_connector.call", requeues.append)
    for name in ("JOB_ID", "NTASKS", "NTASKS_PER_NODE", "STEP_NUM_TASKS"):
        stage.monkeypatch.setenv(f"SLURM_{name}", "2")
    Path("hpc_ckpt_1.ckpt").write_text("left by a run of last year")
    stage.install()
    assert SLURMEnvironment.detect()
    assert stage.attempt(script(), lambda: signal.raise_signal(number)) is None
    assert (list(stage.saves()), requeues) == ([1], [])
    assert [path.name for path in stage.folder.glob("hpc_ckpt*")] == ["hpc_ckpt_1.ckpt"]


def test_an_error_in_the_adapter_leaves_training_as_before(stage, capfd):
    expected = outcome(undisturbed(stage, script()))
    stage.install()
    stage.monkeypatch.setattr(readings.StepReadings, "add_loss", lambda *_: 1 / 0)
    assert outcome(stage.attempt(script(), lambda: stage.stop_file.touch())) == expected
    assert capfd.readouterr().err.count("steps aside") == 1


def test_a_lightning_that_lacks_a_method_is_left_untouched(stage):
    fit = pl.Trainer._fit_impl
    stage.monkeypatch.delattr(ModelCheckpoint, "_save_checkpoint")
    with pytest.raises(AttributeError, match=r"has no ModelCheckpoint\._save_checkpoint"):
        stage.install()
    assert pl.Trainer._fit_impl is fit
