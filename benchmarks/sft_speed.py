"""The sft recipe beside TRL's SFTTrainer, and the loss's memory: python -m benchmarks.sft_speed

Speed: one process trains the same model on the same batches with each trainer, in turns. A run's first step
is not timed, its saves are left out, and the best round counts.
Tokens are counted without padding. The first losses show that all do the same work.

Memory: the peak resident size of a whole pretrain stage with a vocabulary of 256,000, here and in the
checkout named by --against.
"""

import argparse
import contextlib
import gc
import io
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BATCH, STEPS = 8, 3
WORDS = ["the", "job", "saves", "a", "model", "when", "its", "node", "is", "lost", "and", "goes", "on"]
WIDE = {"model_type": "llama", "vocab_size": 256_000, "hidden_size": 256, "intermediate_size": 1024}
WIDE |= {"num_hidden_layers": 4, "num_attention_heads": 4, "tie_word_embeddings": True}


class Finished(Exception):
    """The timed steps are over."""


class Stopwatch:
    def __init__(self):
        self.first_loss, self._times = None, []

    def step_ended(self):
        self._times.append((time.perf_counter(), time.process_time()))
        if len(self._times) == STEPS:
            raise Finished

    @property
    def seconds(self):
        """Wall and CPU."""
        return [last - first for first, last in zip(self._times[0], self._times[-1], strict=True)]


def make_rows():
    """Prompts and answers of about 40 and 60 tokens, of uneven lengths."""
    chance = random.Random(0)

    def text(mean):
        return "".join(
            f" {word}" for word in chance.choices(WORDS, k=round(chance.gammavariate(4, mean / 4)))
        )

    return [{"prompt": f"Say:{text(40)}", "completion": f" So{text(60)}"} for _ in range(BATCH * STEPS)]


def run_recipe(options, rows, folder, watch, **arguments):
    from campaign_recipes import loop, sft

    def report(message):
        if message["kind"] == "metrics":
            watch.first_loss = watch.first_loss or message["values"]["loss"]
            watch.step_ended()

    loop.report = report
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    os.environ.update(stage_variables(folder), CAMPAIGN_INPUT_MODEL=options.model)
    os.environ["CAMPAIGN_INPUT_DATA"] = str(folder / "rows.jsonl")
    sft.run(steps=STEPS, batch_size=BATCH, precision=options.precision, save_every=STEPS, **arguments)


def run_trl(options, rows, folder, watch, **arguments):
    import torch
    from datasets import Dataset
    from transformers import AutoModelForCausalLM, TrainerCallback
    from trl import SFTConfig, SFTTrainer

    class Timing(TrainerCallback):
        def on_step_end(self, *_, **__):
            watch.step_ended()

        def on_log(self, *_, logs, **__):
            watch.first_loss = watch.first_loss or logs["loss"]

    config = SFTConfig(
        str(folder),
        per_device_train_batch_size=BATCH,
        bf16=options.precision == "bf16",
        use_cpu=not torch.accelerator.is_available(),
        train_sampling_strategy="sequential",
        logging_first_step=True,
        disable_tqdm=True,
        report_to="none",
        **arguments,
    )
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    SFTTrainer(model, config, train_dataset=Dataset.from_list(in_order(rows)), callbacks=[Timing()]).train()


def in_order(rows):
    """As the recipe draws them."""
    from campaign_recipes.data.rows import _order

    return [rows[at] for at in _order(len(rows), 0, 0)]


def stage_variables(folder):
    return {"CAMPAIGN_CHECKPOINTS": str(folder), "CAMPAIGN_OUTPUT_HF": str(folder / "hf")}


def compare_speed(options):
    import datasets
    import torch
    import transformers
    from huggingface_hub import snapshot_download

    datasets.disable_progress_bars()
    transformers.logging.disable_progress_bar()
    if not Path(options.model).is_dir():
        options.model = snapshot_download(options.model, allow_patterns=["*.json", "*.safetensors", "*.txt"])
    rows, tokenizer = make_rows(), transformers.AutoTokenizer.from_pretrained(options.model)
    tokens = sum(len(tokenizer.encode(row["prompt"] + row["completion"])) for row in in_order(rows)[BATCH:])
    trainers = {
        "TRL, its defaults": (run_trl, {}),
        "sft, its defaults": (run_recipe, {}),
        "TRL, no recomputing": (run_trl, {"activation_checkpointing": False}),
        "sft, packing": (run_recipe, {"packing": True}),
    }
    watches = {name: [] for name in trainers}
    for _ in range(options.rounds):
        for name, (run, arguments) in trainers.items():
            watches[name].append(watch := Stopwatch())
            quiet, to_the_end = contextlib.redirect_stdout(io.StringIO()), contextlib.suppress(Finished)
            with tempfile.TemporaryDirectory() as folder, quiet, to_the_end:
                run(options, rows, Path(folder), watch, **arguments)
            if torch.distributed.is_initialized():
                torch.distributed.destroy_process_group()
            gc.collect()
            print("{}: {:.2f} s, {:.2f} s of CPU".format(name, *watch.seconds), file=sys.stderr, flush=True)

    print(f"{tokens:,} tokens in {options.precision}, {torch.get_num_threads()} threads")
    print(f"{'':22}first loss   wall s   CPU s   tokens/s   to TRL: wall    CPU")
    best = {
        name: [min(each.seconds[kind] for each in runs) for kind in (0, 1)] for name, runs in watches.items()
    }
    their_wall, their_cpu = best["TRL, its defaults"]
    for name, (wall, cpu) in best.items():
        figures = f"{watches[name][0].first_loss:10.4f}{wall:9.2f}{cpu:8.2f}{tokens / wall:11.0f}"
        print(f"{name:22}{figures}{their_wall / wall:15.2f}{their_cpu / cpu:7.2f}", flush=True)


def peak_memory(checkout):
    """In bytes, with the stage's last line of metrics."""
    program = f"""if True:
        import campaign_recipes.pretrain as pretrain
        assert pretrain.__file__.startswith({str(checkout)!r})
        pretrain.run(config={WIDE}, steps=2, batch_size=2, seq_len=1024)
        print(*(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
    """
    with tempfile.TemporaryDirectory() as folder:
        env = {name: value for name, value in os.environ.items() if not name.startswith("CAMPAIGN_")}
        env |= stage_variables(Path(folder)) | {"CAMPAIGN_DEVICE": "cpu"}
        env["PYTHONPATH"] = os.pathsep.join(str(checkout / part) for part in ("", "providers", "recipes"))
        said = subprocess.check_output([sys.executable, "-c", program], cwd=folder, env=env, text=True)
    lines = said.splitlines()
    return 1024 * int(lines[-1]), [line for line in lines if line.startswith("step:")][-1]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a folder or a hub name"
    )
    parser.add_argument("--precision", choices=["bf16", "fp32"], default="bf16", help="TRL's default is bf16")
    parser.add_argument("--rounds", type=int, default=2, help="0 leaves the speed out")
    parser.add_argument("--against", type=Path, help="another checkout, whose memory is compared")
    options = parser.parse_args()
    if options.rounds:
        compare_speed(options)
    for checkout in [Path(__file__).parents[1], options.against] if options.against else []:
        peak, line = peak_memory(checkout.resolve())
        print(f"{checkout}: peak of {peak / 2**30:.2f} GiB; {line}", flush=True)


if __name__ == "__main__":
    main()
