"""Short scripts under the DeepSpeed and Accelerate adapters, with a list in place of the job.

`python engine_cases.py FOLDER` imports the frameworks once, runs each `case_` function in a fork of its own,
and leaves what went wrong in FOLDER/NAME/error. The adapters change classes, so no two cases share a process.
"""

import copy
import json
import os
import sys
import time
import traceback
from pathlib import Path

import accelerate
import deepspeed
import pytest
import torch
import torch._dynamo

from campaign.frameworks import registry
from campaign.node.trainer import job, loader, protocol, run

REPORTS = []


def start(attempt=1, resume="", **settings):
    """As the hook does at the start of a rank."""
    adapters = [
        {"name": name, "path": str(adapter.path), "modules": adapter.modules}
        for name, adapter in registry.adapters().items()
        if name in ("accelerate", "deepspeed")
    ]
    settings |= {"version": protocol.VERSION, "adapters": adapters, "owner": "train/1", "grace": 60}
    settings |= {"folder": os.path.abspath("attempt"), "claims": os.path.abspath("claims")}
    Path("stage").mkdir(exist_ok=True)
    os.environ[protocol.VARIABLE] = json.dumps(settings)
    variables = {"ATTEMPT": str(attempt), "RESUME": resume, "CHECKPOINTS": "stage", "STOP_FILE": "stop"}
    os.environ.update({f"CAMPAIGN_{name}": value for name, value in variables.items()})
    run.report = job.report = REPORTS.append
    run.MOST_STEPS_UNEXCHANGED = 1
    loader.watch_imports()


def told(kind):
    return [report for report in REPORTS if report["kind"] == kind]


def rows():
    return [row for report in told("steps") for row in report["rows"]]


def steps():
    return [step for step, _, _ in rows()]


def links():
    return {
        link.name: os.path.relpath(link.readlink()) for link in Path("stage").iterdir() if link.is_symlink()
    }


def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 1))


def batch(number):
    return torch.randn(4, 4, generator=torch.Generator().manual_seed(number))


def same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


class Accelerated:
    def __init__(self, scaler=None, **options):
        self.accelerator, model = accelerate.Accelerator(cpu=True, **options), network()
        self.accelerator.scaler = scaler
        if scaler:  # which Accelerate makes only for a GPU
            self.accelerator.unscale_gradients = lambda: scaler.unscale_(self.optimizer.optimizer)
        self.model, self.optimizer = self.accelerator.prepare(model, torch.optim.AdamW(model.parameters()))

    def train(self, *batches):
        for x in batches:
            with self.accelerator.accumulate(self.model):
                self.loss = self.model(x).square().mean()
                self.accelerator.backward(self.loss)
                if self.accelerator.sync_gradients:
                    self.norm = self.accelerator.clip_grad_norm_(self.model.parameters(), 1)
                self.optimizer.step()
                self.optimizer.zero_grad()

    def state(self):
        return copy.deepcopy((self.model.state_dict(), self.optimizer.state_dict()["state"]))


def join_a_group_of_one():
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    deepspeed.ops.__compatible_ops__ = {}  # so that it compiles nothing
    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group(
            "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
        )


def engine_config(zero=0, **more):
    buckets = {"reduce_bucket_size": 100, "allgather_bucket_size": 100}
    return {"train_micro_batch_size_per_gpu": 4, "zero_optimization": {"stage": zero, **buckets}, **more}


def new_engine(model=None, **config):
    join_a_group_of_one()
    model = model or network()
    optimizer = torch.optim.AdamW(model.parameters())
    return deepspeed.initialize(model=model, optimizer=optimizer, config=engine_config(**config))[0]


def train(engine, *batches):
    for x in batches:
        loss = engine(x.to(next(engine.parameters()).dtype)).square().mean()
        engine.backward(loss)
        engine.step()
    return loss


def case_accelerate_reports_the_mean_loss_and_the_norm_of_each_update():
    start()
    script, losses = Accelerated(gradient_accumulation_steps=2), []
    for number in range(4):
        script.train(batch(number))
        losses.append(script.loss.item())
    assert steps() == [1, 2]
    assert rows()[1] == pytest.approx((2, (losses[2] + losses[3]) / 2, script.norm.item()))


def case_accelerate_counts_on_from_a_checkpoint_whose_name_is_no_step():
    script = Accelerated()
    script.accelerator.save_state("epoch_0")
    Path("epoch_0/campaign_step.json").write_text('{"version": 1, "step": 70, "stage": "train/1"}')
    start(attempt=2)
    script = Accelerated()
    script.accelerator.load_state("epoch_0")
    script.train(batch(1))
    script.accelerator.save_state("epoch_1")
    assert (steps(), links()) == ([71], {"step_71": "epoch_1"})


def case_accelerate_leaves_the_steps_to_the_log_after_loading_another_runs_checkpoint():
    Accelerated().accelerator.save_state("parent/step_500")
    start()
    script = Accelerated()
    script.accelerator.load_state("parent/step_500")
    script.train(batch(1))
    script.accelerator.save_state("out/step_1")
    script.accelerator.save_state("out/epoch_0")
    assert (steps(), links()) == ([], {"step_1": "out/step_1"})


def case_accelerate_leaves_the_steps_to_the_log_after_a_resume_by_other_means():
    earlier = Accelerated()
    earlier.train(batch(1))
    start()
    script = Accelerated()
    script.optimizer.load_state_dict(earlier.optimizer.state_dict())
    script.train(batch(2))
    assert told("hello")[-1]["can"] == ["leave"]


def case_accelerate_trusts_its_count_in_a_later_attempt_once_the_script_saves_through_it():
    start(attempt=2)
    script = Accelerated()
    script.train(batch(1))
    script.accelerator.save_state("out/epoch_0")
    script.train(batch(2))
    assert (steps(), links()) == ([2], {"step_1": "out/epoch_0"})


def case_accelerate_gives_way_to_checkpoint_names_that_count_micro_batches():
    start()
    script = Accelerated(gradient_accumulation_steps=4)
    script.train(*map(batch, range(4)))
    script.accelerator.save_state("stage/step_4")
    script.train(*map(batch, range(4)))
    assert (steps(), told("hello")[-1]["cannot"]) == ([1], ["steps", "skip"])


def case_accelerate_leaves_the_steps_to_the_log_if_it_never_sees_the_loss():
    start()
    script = Accelerated()
    script.model(batch(1)).sum().backward()
    script.optimizer.step()
    script.accelerator.save_state("out/epoch_0")
    assert (steps(), links()) == ([], {"step_1": "out/epoch_0"})


def case_accelerate_skips_a_batch_and_keeps_weights_buffers_optimizer_and_scaler():
    plain = Accelerated(torch.amp.GradScaler("cpu"))
    plain.train(batch(2), batch(4))
    start(skip=[[1, 1], [3, 3]])
    script = Accelerated(torch.amp.GradScaler("cpu"))
    script.train(batch(1) * torch.nan, batch(2), batch(3) * torch.nan, batch(4))
    same(script.state(), plain.state())
    assert script.accelerator.scaler.get_scale() == plain.accelerator.scaler.get_scale()
    assert [loss is None for _, loss, _ in rows()] == [True, False, True, False]


def case_accelerate_leaves_only_after_a_save_that_the_script_would_resume_from():
    start()
    script = Accelerated()
    Path("stop").touch()
    script.train(batch(1), batch(2))
    script.accelerator.save_state("out/best_2")
    script.train(batch(3))
    script.accelerator.save_state("out/step_3")  # it returns, so the script may write more beside it
    saved = script.state()[1]
    with pytest.raises(SystemExit, match="75"):
        script.train(batch(4))
    same(script.state()[1], saved)
    assert (links(), told("leaving")[0]["step"]) == ({"step_3": "out/step_3"}, 3)


def case_a_script_with_no_sign_of_resuming_keeps_its_walltime():
    os.environ["CAMPAIGN_DEADLINE"] = str(time.time() + 30)
    start()
    script = Accelerated()
    Path("stop").touch()
    script.train(batch(1))
    script.accelerator.save_state("out/step_1")
    script.train(batch(2))
    assert (steps(), told("leaving")) == ([1, 2], [])


def case_accelerate_steps_aside_for_uneven_inputs():
    start()
    script = Accelerated()
    script.train(batch(1))
    script.model._join_config = torch.distributed.algorithms.join._JoinConfig(True, False, True)
    script.train(batch(2), batch(3))
    assert (steps(), len(told("aside"))) == ([1], 1)


def case_accelerate_follows_its_deepspeed_engine_alone():
    start()
    join_a_group_of_one()
    os.environ.update(ACCELERATE_USE_DEEPSPEED="true", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    plugin = accelerate.DeepSpeedPlugin(hf_ds_config=engine_config(zero=2, gradient_accumulation_steps=2))
    accelerator, model = accelerate.Accelerator(deepspeed_plugin=plugin), network()
    accelerator.state.distributed_type = accelerate.DistributedType.DEEPSPEED  # which it is not on a CPU
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    for number in range(4):
        with accelerator.accumulate(model):
            accelerator.backward(model(batch(number)).square().mean())
            optimizer.step()
    accelerator.save_state("out/epoch_0")
    assert {hello["name"] for hello in told("hello")} == {"accelerate"}
    assert (model.global_steps, steps(), links()) == (2, [1, 2], {"step_2": "out/epoch_0"})


def case_the_learning_rate_and_what_the_script_logs_are_reported():
    start()
    script = Accelerated()
    script.train(batch(1), batch(2))
    script.accelerator.log({"accuracy": torch.tensor(0.5), "note": "text"}, step=77)
    script.accelerator.log(values={"eval": {"loss": 2}})
    reported = [(report["step"], report["values"]) for report in told("metrics")]
    assert reported == [(1, {"lr": 1e-3}), (2, {"lr": 1e-3}), (2, {"accuracy": 0.5}), (2, {"eval/loss": 2})]


def case_an_engines_learning_rate_is_reported():
    start()
    train(new_engine(), batch(1), batch(2))
    assert [(each["step"], each["values"]) for each in told("metrics")] == [
        (1, {"lr": 1e-3}),
        (2, {"lr": 1e-3}),
    ]


def case_inference_is_not_reported():
    start()
    accelerator = accelerate.Accelerator(cpu=True)
    accelerator.prepare(network())(batch(1))
    accelerator.save_state("out/step_1")
    join_a_group_of_one()
    engine = deepspeed.initialize(model=network(), config=engine_config())[0]
    engine(batch(1))
    assert (REPORTS, links(), list(Path("out").rglob("campaign*"))) == ([], {}, [])


def case_the_real_trainer_is_not_reported_and_compiles_and_dials_nothing():
    import transformers

    class Model(torch.nn.Linear):
        def forward(self, x):
            return {"loss": super().forward(x).square().mean()}

    start()
    outside = []
    sys.addaudithook(lambda event, what: event == "socket.connect" and outside.append(what[1]))
    deepspeed.ops.op_builder.builder.OpBuilder.jit_load = lambda builder, *_: outside.append(builder.name)
    arguments = transformers.TrainingArguments("out", max_steps=2, save_steps=1, use_cpu=True, report_to=[])
    trainer = transformers.Trainer(Model(4, 1), arguments, train_dataset=[{"x": x} for x in batch(1)])
    assert trainer.train().global_step == 2
    assert (REPORTS, outside) == ([], [])


def case_an_engine_that_a_trainer_has_made_is_not_reported():
    start()
    for package in ("transformers", "trl", "lightning", "pytorch_lightning", "megatron"):
        engine = eval("make()", {"__name__": f"{package}.trainer", "make": new_engine})
        train(engine, batch(1))
    assert REPORTS == []


def case_deepspeed_counts_on_from_its_checkpoint_under_any_tag():
    earlier = new_engine(zero=2, gradient_accumulation_steps=2)
    train(earlier, *map(batch, range(6)))
    earlier.save_checkpoint("out", "epoch0")
    start(attempt=2)
    engine = new_engine(zero=2, gradient_accumulation_steps=2)
    engine.load_checkpoint("out")
    losses = [train(engine, batch(number)).item() for number in range(2)]
    engine.save_checkpoint("out", tag="epoch1")
    assert rows() == [pytest.approx((4, sum(losses) / 2, float(engine.get_global_grad_norm())))]
    assert links() == {"global_step4": "out/epoch1"}


def skips_in_deepspeed(layers=(0, 1, 2), **config):
    def weights(engine):
        with deepspeed.zero.GatheredParameters(list(engine.parameters())):
            return copy.deepcopy(engine.module.state_dict())

    def model():
        return torch.nn.Sequential(*(layer for place, layer in enumerate(network()) if place in layers))

    plain = new_engine(model(), **config)
    train(plain, batch(1), batch(3))
    start(skip=[[2, 2]])
    engine = new_engine(model(), **config)
    train(engine, batch(1), batch(2) * 100, batch(3))
    same(weights(engine), weights(plain))
    assert (engine.global_steps, steps()) == (3, [1, 2, 3])


def case_deepspeed_skips_a_batch_without_zero():
    skips_in_deepspeed()


def case_deepspeed_skips_a_batch_under_zero_2_in_bfloat16():
    skips_in_deepspeed(layers=(0, 2), zero=2, bf16={"enabled": True})  # a batch norm needs float32


def case_deepspeed_skips_a_batch_under_zero_3():
    skips_in_deepspeed(zero=3)


def case_deepspeed_follows_a_pipeline():
    start()
    join_a_group_of_one()
    deepspeed.init_distributed("gloo")
    model = deepspeed.PipelineModule(list(network()), num_stages=1, loss_fn=torch.nn.MSELoss())
    engine = new_engine(model, gradient_accumulation_steps=2)
    loss = engine.train_batch((batch(number), torch.ones(4, 1)) for number in range(2))
    assert [row[:2] for row in rows()] == [pytest.approx((1, loss.item()))]


def case_deepspeed_steps_aside_for_an_actor_and_a_critic():
    start()
    actor, critic = new_engine(), new_engine()
    train(actor, batch(1))
    train(critic, batch(1))
    assert ([report["kind"] for report in REPORTS], actor.global_steps) == (["aside"], 1)


def case_deepspeed_reports_a_compile():
    from deepspeed.ops.op_builder import CPUAdamBuilder, builder

    builder.OpBuilder.jit_load = lambda *_: told("phase")[-1]["name"]
    start()
    assert CPUAdamBuilder().load() == "compile"
    assert told("phase")[-1]["name"] is None


def case_a_framework_that_lacks_a_method_trains_as_before():
    del accelerate.Accelerator.save_state, deepspeed.DeepSpeedEngine.save_checkpoint
    start()
    Accelerated().train(batch(1))
    train(new_engine(), batch(1))
    assert [report["kind"] for report in REPORTS] == ["aside", "aside"]


def case_an_accelerator_that_lacks_an_attribute_trains_as_before():
    del accelerate.Accelerator.is_main_process
    start()
    Accelerated().train(batch(1))
    assert [report["why"].endswith("has no is_main_process") for report in REPORTS] == [True]


def case_an_error_in_the_adapter_leaves_training_and_saves_as_before():
    plain = Accelerated()
    plain.train(batch(1), batch(2), batch(3))
    start()
    script = Accelerated()
    script.train(batch(1))
    del os.environ["CAMPAIGN_CHECKPOINTS"]
    script.accelerator.save_state("out/step_1")
    script.train(batch(2), batch(3))
    same(script.state(), plain.state())
    assert (len(told("aside")), Path("out/step_1/optimizer.bin").exists()) == (1, True)


def run_in_a_fork(case, folder):
    folder.mkdir()
    if os.fork():
        (folder / "status").write_text(str(os.wait()[1]))
        return
    try:
        os.chdir(folder)
        case()
    except BaseException:
        (folder / "error").write_text(f"{traceback.format_exc()}\n{REPORTS}")
    os._exit(0)


if __name__ == "__main__":
    for name, case in list(globals().items()):
        if name.startswith("case_") and all(word in name for word in sys.argv[2:]):
            run_in_a_fork(case, Path(sys.argv[1], name))
