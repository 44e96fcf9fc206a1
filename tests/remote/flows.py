"""The part of the Flows language that our definitions use, as Globus documents it: a check and a runner."""

import re
from types import SimpleNamespace

COMPUTE = "https://compute.actions.globus.org/v3"
TRANSFER = "https://transfer.actions.globus.org/transfer"

_FIELDS = {
    "Action": "ActionUrl Parameters ResultPath WaitTime ExceptionOnActionFailure Catch RunAs Next End",
    "Choice": "Choices Default",
    "Wait": "Seconds Next End",
    "Pass": "Parameters Result ResultPath Next End",
    "Fail": "Error Cause",
}
# For each provider: the parameters that it needs, and the others that it takes.
_PARAMETERS = {
    COMPUTE: ({"endpoint_id", "tasks"}, {"user_endpoint_config"}),
    TRANSFER: ({"source_endpoint", "destination_endpoint", "DATA"}, {"sync_level", "verify_checksum"}),
}


def _names(parameters):
    return {re.sub(r"\.[$=]$", "", name) for name in parameters}


def check(definition):
    assert definition.keys() <= {"StartAt", "States", "Comment"}
    states, reached = definition["States"], [definition["StartAt"]]
    for name in reached:
        state = states[name]
        assert state.keys() <= {"Type", "Comment", *_FIELDS[state["Type"]].split()}
        assert state["Type"] in ("Choice", "Fail") or ("Next" in state) != ("End" in state)
        targets = [
            state.get("Next"),
            state.get("Default"),
            *(rule["Next"] for rule in state.get("Choices", ())),
        ]
        reached += [target for target in dict.fromkeys(targets) if target and target not in reached]
        if state["Type"] == "Action":
            parameters, (needed, optional) = state["Parameters"], _PARAMETERS[state["ActionUrl"]]
            assert needed <= _names(parameters) <= needed | optional
            assert all(_names(task) == {"function_id", "kwargs"} for task in parameters.get("tasks", ()))
            assert all(
                _names(item) == {"source_path", "destination_path"} for item in parameters.get("DATA", ())
            )
    assert sorted(reached) == sorted(states)


def _look_up(path, data):
    for part in re.findall(r"\w+", path):
        data = data[int(part) if part.isdecimal() else part]
    return data


def _evaluate(expression, data):
    names = {
        name: SimpleNamespace(**value) if isinstance(value, dict) else value for name, value in data.items()
    }
    return eval(expression, {"__builtins__": {}, "getattr": data.get}, names)


def _fill(value, data):
    if isinstance(value, list):
        return [_fill(entry, data) for entry in value]
    if not isinstance(value, dict):
        return value
    ways = {".$": _look_up, ".=": _evaluate}
    return {
        name[:-2] if name[-2:] in ways else name: ways.get(name[-2:], _fill)(entry, data)
        for name, entry in value.items()
    }


def _holds(rule, data):
    if "And" in rule:
        return all(_holds(part, data) for part in rule["And"])
    if "IsPresent" in rule:
        return (rule["Variable"].removeprefix("$.") in data) == rule["IsPresent"]
    return _look_up(rule["Variable"], data) == rule.get("BooleanEquals", rule.get("StringEquals"))


def run(definition, schema, inputs, providers, wait=lambda: None):
    """The name of the last state, and the data. `providers` maps an action's URL to a function."""
    assert set(schema["required"]) <= inputs.keys() <= schema["properties"].keys()
    name, data = definition["StartAt"], dict(inputs)
    while True:
        state = definition["States"][name]
        if state["Type"] == "Action":
            details = providers[state["ActionUrl"]](_fill(state["Parameters"], data))
            data[state["ResultPath"].removeprefix("$.")] = {"details": details}
        elif state["Type"] == "Wait":
            wait()
        rule = next((rule for rule in state.get("Choices", ()) if _holds(rule, data)), state)
        if not (following := rule.get("Next") or state.get("Default")):
            return name, data
        name = following
