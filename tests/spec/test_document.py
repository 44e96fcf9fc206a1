"""Files as people write them."""

import contextlib
import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from campaign.base.errors import BadInput
from campaign.spec import document

CLEAN = """\
name: demo
stages:
  a:
    command: echo é
    ranks_per_node: 2
    launch: once
    outputs: {model: hf-checkpoint}
  b:
    recipe: sft
    with: {batch_size: 4}
    inputs: {model: a.model}
"""
ONE = "stages:\n  a:\n    command: x\n"

VARIANTS = {
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "blank lines": CLEAN.replace("\n", "\n \n\t\n"),
    "stray tabs": CLEAN.replace(": ", ":\t").replace("\n", "\t# note\n"),
    "markers": f"%YAML 1.2\n---\n{CLEAN}...\n---\n",
    "case": CLEAN.replace("stages", "Stages").replace("once", "ONCE").replace("a.model", "A.Model"),
    "separators": CLEAN.replace("_", "-").replace("hf-checkpoint", "HF_checkpoint"),
    "quoted numbers": CLEAN.replace("2", '"2"').replace("4", "'4'"),
    "empty sections": CLEAN + "    env:\n    checkpoints:\ndefaults:\nprofiles:\n",
    "anchors": "x-base: &base {launch: once, ranks_per_node: 9}\n"
    + CLEAN.replace("launch: once", "<<: *base"),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant_gives_the_same_plan(load, variant):
    assert load(VARIANTS[variant]) == load(CLEAN)


def test_json_is_read(load):
    text = json.dumps({"stages": {"a": {"command": "echo \U0001f680"}}}, indent="\t")
    assert load(text.encode()).stages["a"].command == "echo \U0001f680"


def test_values_stay_as_typed(load):
    env = "{A: 1.10, B: True, C: 010, D: 12:00:00, E: 2026-01-01, F: no, G: , H: 'a\tb'}"
    stage = load(f"stages: {{a: {{command: [run, 3e-4, 0x10, null], env: {env}}}}}").stages["a"]
    assert stage.command == ("run", "3e-4", "0x10", "null")
    assert list(stage.env.values()) == ["1.10", "True", "010", "12:00:00", "2026-01-01", "no", "", "a\tb"]


def test_tabs_in_a_script_are_kept(load):
    plan = load(b"stages:\n  a:\n    command: |\n      a\tb\t\n      \tc\n    nodes:\t2\n")
    assert plan.stages["a"].command == "a\tb\t\n\tc\n"


@pytest.mark.parametrize(
    ("text", "start", "cause"),
    [
        ("", "c.yaml:1:", "empty"),
        ("# nothing\n", "c.yaml:1:", "empty"),
        ("- a\n", "c.yaml:1:", "key: value"),
        ("name: x\n", "c.yaml:1:", "no stages"),
        (ONE + "    nodez: 2\n", "c.yaml:4: stages.a.nodez:", "unknown key; did you mean nodes?"),
        (ONE.replace("command", "comand"), "c.yaml:3: stages.a.comand:", "did you mean command?"),
        (ONE + "    command: y\n", "c.yaml:4: stages.a.command:", "duplicate key, first given on line 3"),
        (ONE + "    Command: y\n", "c.yaml:4: stages.a.Command:", "duplicate key"),
        (ONE + "\tnodes: 2\n", "c.yaml:4:", "tab"),
        (ONE + "\xa0\xa0\xa0\xa0nodes: 2\n", "c.yaml:4:", "no-break space"),
        (ONE + "    queue: \u201cprod\u201d\n", "c.yaml:4:", "quotation mark"),
        (ONE + "    queue: \0\n", "c.yaml:4:", "control character"),
        (ONE + "    nodes:2\n", "c.yaml:4:", "space after the colon"),
        (ONE + "    after: [b\n  b: {}\n", "c.yaml:4:", "close the bracket"),
        (ONE + "    queue: 'a\n", "c.yaml:4:", "close the quote"),
        (ONE + "    nodes:\n", "c.yaml:4: stages.a.nodes:", "no value"),
        (ONE + "    nodes: true\n", "c.yaml:4: stages.a.nodes:", "whole number"),
        (ONE + "    nodes: 0\n", "c.yaml:4: stages.a.nodes:", "at least 1"),
        (ONE + "    walltime: 12:00\n", "c.yaml:4: stages.a.walltime:", "ambiguous"),
        (ONE + "    env: {A-B: 1}\n", "c.yaml:4: stages.a.env.A-B:", "variable's name"),
        (ONE + "  A: {command: y}\n", "c.yaml:4: stages.A:", "only in case"),
        (ONE + "  ../b: {command: y}\n", "c.yaml:4: stages.../b:", "not a safe name"),
        (ONE + "name: my run\n", "c.yaml:4: name:", "such as my-run"),
        (ONE + "walltime: 1h\n", "c.yaml:4: walltime:", "under defaults"),
        (ONE + "---\n" + ONE, "c.yaml:4:", "second YAML document"),
        (ONE + "    env: !!python/object:os.system {}\n", "c.yaml:4:", "not supported"),
        ("a: &a [*a]\n", "c.yaml:1:", "alias"),
        ("a: " + "[" * 60 + "]" * 60, "c.yaml:1:", "nested deeper"),
    ],
)
def test_one_mistake_gives_one_message_with_its_line(refusal, text, start, cause):
    message = refusal(text.encode())
    assert message.startswith(start)
    assert cause in message
    assert "\n" not in message


def test_all_mistakes_are_told_in_order(refusal):
    message = refusal("""
        defaults: {nodez: 2}
        stages:
          a: {command: x, launch: twice, walltime: soon}
          b: {command: x, after: [nowhere]}
        """)
    assert [line.split(":")[1] for line in message.splitlines()] == ["1", "3", "3", "4"]


def test_aliases_cannot_multiply_or_nest_past_the_limits(refusal):
    wide = [f"x-{i}: &a{i} [{', '.join([f'*a{i - 1}'] * 9)}]" for i in range(1, 12)]
    assert "aliases expanded" in refusal("\n".join(["x-0: &a0 [x]", *wide]))
    deep = [f"x-{i}: &a{i} [*a{i - 1}]" for i in range(1, 99)]
    assert "nested deeper" in refusal("\n".join(["x-0: &a0 [x]", *deep]))


def test_a_huge_file_is_refused(refusal):
    assert "larger than the limit" in refusal(b"#" * (document.MAX_BYTES + 1))


PIECES = st.sampled_from([*"\t\n :-[]{},&*!|>'\"%@#?0.", "null", "<<: ", "a", "1e9", "[]", "{}", "\\"])


@settings(
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(st.lists(st.tuples(st.integers(0, len(CLEAN)), st.integers(0, 12), PIECES), min_size=1, max_size=3))
def test_damage_gives_a_plan_or_a_message(load, edits):
    text = CLEAN
    for position, length, piece in edits:
        text = text[:position] + piece + text[position + length :]
    with contextlib.suppress(BadInput):
        assert load(text.encode()).stages
