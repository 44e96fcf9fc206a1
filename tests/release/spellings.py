"""The other ways in which the release lets a campaign file be written."""


def each(template, words):
    return [template.replace("WORD", word) for word in words.split()]


OFF = "off false no none never disabled"

# Each is the rest of a stage that has a command. The first shows the defaults.
STAGE = [
    "",
    "partition: debug",
    "environment: {A: 1.10}",
    "env: [A=1, B=x]",
    "Ranks-Per-Node: 2",
    "drills: [100, hang@200, freeze at step 300]",
    "drill: {abort: [10, 20], 30: hang}",
    "nodes: 200, spares: 2%, min_nodes: 100",
    "nodes: 200, spares: 2 percent",
    "guard: {rise: 20%}",
    "checkpoints: {keep: all, every: 20m}",
    "preload: numpy",
    "inputs: {a: {source: gate.out}, b: gate, c: gate@5, d: ./trainer.py}",
    "inputs: {a: gate@every:5}",
    "notify: {url: $HOOK, events: [done, fail, exclude]}",
    "notify: {command: cat, on: finish}",
    "notify: cat",
    *each("drill: {WORD: 5}", "step steps at at_step at_steps"),
    *each("drill: {step: 5, WORD: hang, host: 0}", "kind type action inject"),
    *each(
        "drill: WORD@5", "sigabrt abrt crash stall wedge frozen frozen-host freeze-host freeze-node sigstop"
    ),
    *each("launch: WORD", "rank per-rank node per-node ONCE"),
    *each("checkpoints: {layout: WORD}", "huggingface hf-trainer trl ezpz"),
    *each("checkpoints: {layout: WORD}", "auto marker hf torchtitan megatron deepspeed lightning"),
    *each("outputs: {out: WORD}", "hf dcp dir folder"),
    *each("guard: {kind: WORD}", "grpo ppo rl supervised"),
    *each("guard: WORD, watchdog: WORD, signal: WORD, spares: WORD, drill: WORD", OFF),
    *each("pack: WORD", "on true yes"),
    *each("signal: WORD", "usr1 SIGUSR2 15"),
    *each("exclude_for: WORD", "forever campaign 7d"),
    *each("walltime: WORD", "90 90s 45m 1h30m '6hours' 12:00:00 1-00:00:00"),
]

# Each is a `site`, beside the documented spelling that it stands for.
SITE = {
    "{name: slurm, partition: q, project: p}": "{name: slurm, queue: q, account: p}",
    "{base: slurm}": "{extends: slurm}",
    "{file: slurm}": "{extends: slurm}",
    "{scheduler: pbspro}": "{scheduler: pbs}",
    "{scheduler: openpbs}": "{scheduler: pbs}",
    **{f"{{scheduler: {name.upper()}}}": f"{{scheduler: {name}}}" for name in ("local", "slurm")},
    **{
        f"{{name: slurm, launcher: {name.upper()}}}": f"{{name: slurm, launcher: {name}}}"
        for name in ("local", "srun", "mpiexec", "pals", "mpich", "openmpi")
    },
}


def campaign_file():
    """No stage gets further than the gate, which only waits."""
    gate = "  gate: {command: sleep 600, outputs: {out: file}}\n"
    stages = (f"  s{n}: {{command: 'true', after: gate, {keys}}}\n" for n, keys in enumerate(STAGE))
    return "x-anchors: {}\nstages:\n" + gate + "".join(stages)
