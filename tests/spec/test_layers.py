"""Site defaults, `defaults`, the stage, a profile and `--set`."""

import pytest

FILE = """
    site: {name: slurm, queue: gpu, defaults: {walltime: 1h, grace: 5s, watchdog: {startup: 1m, step: 2m}}}
    defaults: {walltime: 2h, env: {A: a, B: b}, watchdog: {step: 3m}}
    stages:
      prep: {command: x, outputs: {data: dataset}}
      sft:
        recipe: sft
        walltime: 3h
        env: {B: own}
        with: {steps: 9, lr: 0.002}
      extra: {command: y}
    profiles:
      big:
        site: {account: P}
        stages:
          sft: {walltime: 4h, with: {steps: 99}}
          extra: null
          added: {command: z, after: sft}
    """


def test_each_layer_beats_the_one_before(load):
    stages = load(FILE).stages
    assert (stages["prep"].grace, stages["prep"].walltime, stages["sft"].walltime) == (5, 7200, 10800)
    assert (stages["sft"].watchdog.startup, stages["sft"].watchdog.step) == (60, 180)
    assert stages["sft"].env == {"A": "a", "B": "own"}
    assert load(FILE, profile="big").stages["sft"].walltime == 14400
    assert load(FILE, "sft.walltime=5h", profile="big").stages["sft"].walltime == 18000


def test_a_profile_merges_adds_and_drops(load):
    stages = load(FILE, profile="big").stages
    assert list(stages) == ["prep", "sft", "added"]
    assert stages["sft"].arguments == {"steps": 99, "lr": 0.002}
    assert stages["sft"].outputs["hf"].name == "checkpoint-99-hf"
    assert (stages["sft"].site.account, stages["sft"].queue) == ("P", "gpu")


def test_changed_defaults_stay_under_a_stages_own_keys(load):
    stages = load(FILE, "defaults.walltime=20s").stages
    assert (stages["prep"].walltime, stages["sft"].walltime) == (20, 10800)


@pytest.mark.parametrize(
    ("override", "field", "expected"),
    [
        ("stages.sft.with.lr=1e-5", "arguments", {"steps": 9, "lr": 1e-5}),
        ("sft.with={seed: 3, lr: null}", "arguments", {"steps": 9, "lr": None, "seed": 3}),
        ("sft.with.steps=null", "arguments", {"lr": 0.002}),
        ("sft.after=[prep, extra]", "after", ("prep", "extra")),
        ("sft.env.A=null", "env", {"B": "own"}),
        ("sft.env.A=", "env", {"A": "", "B": "own"}),
        ('sft.env.A={"k": 1} # x=1.10', "env", {"A": '{"k": 1} # x=1.10', "B": "own"}),
        ("sft.walltime=12:00:00", "walltime", 43200),
        ("sft.command=[ -f x ] && echo a: b", "command", "[ -f x ] && echo a: b"),
        ("sft.command=true", "recipe", None),
    ],
)
def test_set(load, override, field, expected):
    assert getattr(load(FILE, override).stages["sft"], field) == expected


def test_naming_another_site_starts_afresh(load):
    site = load(FILE, "site.account=007", "site=pbs").stages["sft"].site
    assert (site.scheduler, site.queue, site.account) == ("pbs", None, "007")
    assert load(FILE, "site=slurm").stages["sft"].queue == "gpu"
    inline = "site: {scheduler: pbs}\nstages: {a: {command: x}}"
    assert load(inline, "site=local").stages["a"].site.scheduler == "local"


def test_a_plain_site_name_takes_settings(load):
    site = load("site: aurora\nstages: {a: {command: x}}", "site.account=X").stages["a"].site
    assert (site.name, site.account) == ("aurora", "X")


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("sft.nodez=2", "did you mean nodes?"),
        ("sftt.nodes=2", "did you mean sft?"),
        ("stages.sftt.nodes=2", "did you mean sft?"),
        ("nodes=2", "say which stage"),
        ("sft.nodes", "KEY=VALUE"),
        ("site=", "no value"),
        ("sft.with.lr=fast", "number"),
        ("sft.after=[prep", "close the bracket"),
        ("sft.nodes.x=1", "whole number"),
        ("site=arora", "did you mean aurora?"),
    ],
)
def test_a_bad_override_is_named(refusal, override, cause):
    message = refusal(FILE, override)
    assert message.startswith(f"--set {override}:")
    assert cause in message


def test_an_unknown_profile_gets_the_choices(refusal):
    assert "no profile huge: the profiles are big" in refusal(FILE, profile="huge")


def test_defaults_do_not_make_a_stage_wait_for_itself(load):
    stages = load(FILE, "defaults.after=prep", "defaults.inputs.data=prep.data").stages
    assert (stages["prep"].parents, stages["sft"].parents) == (set(), {"prep"})


def test_default_arguments_pass_over_commands(load):
    stages = load(FILE, "defaults.with.seed=7").stages
    assert (stages["prep"].arguments, stages["sft"].arguments["seed"]) == ({}, 7)


def test_a_misspelt_override_adds_no_stage(refusal):
    assert "did you mean sft?" in refusal(FILE, "defaults.command=x", "stages.sftt.nodes=2")
