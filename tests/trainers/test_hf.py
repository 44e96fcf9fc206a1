"""Hugging Face's Trainer and the `trl` command, on two ranks, through every fault in real campaigns."""

import json
import runpy
import shlex
from pathlib import Path

import pytest

from tests.trainers import faults

pytestmark = [pytest.mark.trainers, pytest.mark.timeout(2400)]

EXAMPLES = Path(__file__).parents[2] / "examples"
SCRIPT = ("hf_script.py", "hf_tiny.py", "hf_faults.py")
SCHEDULE = {"max_steps": faults.STEPS, "save_strategy": "steps", "save_steps": faults.SAVE_EVERY}

# The command starts TRL's script in a new process, which is where the faults must strike.
IN_TRLS_SCRIPT = """
import sys

if "trl/scripts/" in " ".join(sys.orig_argv[:3]):
    import hf_faults
"""
REWARD = "def longer(completions, **columns):\n    return [float(len(text)) for text in completions]\n"
TRL_FLAGS = {
    "sft": "--dataset_name ../answers --gradient_accumulation_steps 2",
    "dpo": "--dataset_name ../preferences --use_peft --lora_r 2",
    # Completions are used for two steps, so that a save on an odd step falls in between.
    "grpo": "--dataset_name ../answers --reward_funcs reward.longer --num_generations 2 --num_iterations 2"
    " --max_completion_length 3",
}


def script_stage(**settings):
    return {
        "command": f"python hf_script.py {shlex.quote(json.dumps(settings))}",
        "ranks_per_node": 2,
        "preload": ["transformers.trainer", "transformers.models.llama.modeling_llama"],
        "outputs": {"model": {"type": "hf-checkpoint", "from": "out/final"}},
    }


def trl_stage(project, method):
    root = project.root
    runpy.run_path(f"{EXAMPLES}/trl/prepare.py")["write_all"](
        root / "model", root / "answers", root / "preferences"
    )
    (root / "sitecustomize.py").write_text(IN_TRLS_SCRIPT)
    (project.folder / "reward.py").write_text(REWARD)
    schedule = " ".join(f"--{name} {value}" for name, value in SCHEDULE.items())
    return {
        "command": f"trl {method} --nproc_per_node 2 --standalone --local_addr 127.0.0.1"
        f" --model_name_or_path {root}/model {TRL_FLAGS[method].replace('..', str(root))} {schedule}"
        " --output_dir out --per_device_train_batch_size 2 --learning_rate 1e-3 --use_cpu --bf16 false",
        "launch": "once",
        "env": {"PYTHONPATH": f"{root}:{project.folder}", "HF_HOME": str(root / "cache")},
        "outputs": {"model": {"type": "hf-checkpoint", "from": "out"}},
    }


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(name, marks=pytest.mark.xdist_group(f"hf-{name}")) for name in ("trainer", *TRL_FLAGS)
    ],
)
def met(request, tmp_path_factory):
    with faults.module_project(tmp_path_factory) as project:
        faults.prepare(project, *SCRIPT)
        stage = script_stage(**SCHEDULE) if request.param == "trainer" else trl_stage(project, request.param)
        met = faults.meet_faults(project, lambda name: stage)
        met.trainer = request.param
        yield met


def test_progress_is_seen(met):
    met.check_progress()
    assert ("reward" in met.project.stage()["metrics"]) == (met.trainer == "grpo")


def test_a_kill_is_resumed_from_the_scripts_last_save(met):
    met.check_kill()


def test_a_kill_during_a_save_is_resumed_from_the_save_before(met):
    met.check_kill_in_save()


def test_it_saves_at_the_walltime_and_repeats_no_step(met):
    met.check_walltime()


def test_it_saves_on_a_stop_and_does_not_export(met):
    met.check_stop()


def test_a_hang_is_ended_and_resumed(met):
    met.check_hang()


def test_a_bad_batch_is_rolled_back_and_skipped(met):
    met.check_bad_batch()


def test_a_branch_starts_with_its_parents_weights(met):
    met.check_branch()


def test_it_exports_the_weights_of_an_undisturbed_run(met):
    met.check_same_as_undisturbed()
    ours, alone, branch = (exported(met.project, name) for name in ("train", "undisturbed", "branch"))
    assert ours == alone != branch


def exported(project, stage):
    [file] = Path(project.stage(stage)["outputs"]["model"]).rglob("*.safetensors")
    return file.read_bytes()
