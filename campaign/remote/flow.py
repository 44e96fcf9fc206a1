"""A Globus Flow that transfers something and then runs or branches a campaign, or only repairs one."""

import hashlib
import json
from dataclasses import dataclass

from campaign.artifacts.manifest import SUFFIX
from campaign.base.disk import Record
from campaign.remote.config import Endpoint
from campaign.remote.protocol import VERSION, validate

COMPUTE = "https://compute.actions.globus.org/v3"
TRANSFER = "https://transfer.actions.globus.org/transfer"
TRANSFER_SECONDS = 7 * 86400
CALL_SECONDS = 86400  # a multi-user endpoint's worker waits in the site's queue
POLL_SECONDS = 180  # ALCF's endpoint ends a worker's job after 240 s idle, and a later call queues anew

_REPLY = "$.call.details.results[0].output"
_PATH = {"type": "string", "pattern": "[^/]$", "description": "Of a file or a folder, with no / at the end"}
_INPUT_DESCRIPTIONS = {
    "endpoint_id": "The Globus Compute endpoint on the site",
    "function_id": "What `campaign remote register` printed",
    "file": "The campaign file's path on the site",
    "dir": "The campaign's run directory on the site",
    "branch": "The new stage's name",
}


@dataclass(frozen=True)
class Flow:
    """Builds a Flow's definition and its input schema. Whatever is not known yet becomes an input."""

    request: Record
    transfers: bool
    endpoint: Endpoint | None
    function_id: str | None

    def __post_init__(self) -> None:
        landed = {"landed": {"id": "id", "path": "/path"}} if self.transfers else {}
        validate(
            {
                "version": VERSION,
                "key": "key",
                **self.request,
                **dict.fromkeys(self._keys_from_input, "x"),
                **landed,
            }
        )

    @property
    def _is_repair(self) -> bool:
        return bool(self.request["action"] == "repair")

    @property
    def _keys_from_input(self) -> list[str]:
        """The request's keys that each run supplies."""
        if self.request["action"] == "run":
            return [] if "file" in self.request else ["file"]
        keys = [] if self.request.keys() & {"file", "dir", "name"} else ["dir"]
        if not self._is_repair and "branch" not in self.request:
            keys.append("branch")
        return keys

    def definition(self) -> Record:
        states = self._transfer_states() if self.transfers else {}
        request = {
            "version": VERSION,
            **self.request,
            **{f"{key}.$": f"$.{key}" for key in self._keys_from_input},
        }
        if self.transfers:
            request["landed"] = {"id.$": "$.destination.id", "path.$": "$.destination.path"}
        if not self._is_repair:
            request["key.="] = f"getattr('key', {self._default_key()})"
        states["Call"] = self._call(request)
        choices = [{"Variable": f"{_REPLY}.ok", "BooleanEquals": False, "Next": "Refused"}]
        if not self._is_repair:  # a Timer comes back by itself
            choices += [
                {"Variable": f"{_REPLY}.transferring", "BooleanEquals": True, "Next": "Pause"},
                {"Variable": f"{_REPLY}.state", "StringEquals": "failed", "Next": "Failed"},
            ]
            states |= {
                "Pause": {"Type": "Wait", "Seconds": POLL_SECONDS, "Next": "Tend"},
                "Tend": self._call({"version": VERSION, "action": "repair", "dir.$": f"{_REPLY}.dir"}),
                "Failed": _fail("CampaignFailed", "`campaign remote status` says why."),
            }
        states |= {
            "Check": {"Type": "Choice", "Choices": choices, "Default": "Done"},
            "Refused": _fail("RequestRefused", "The site's reply says why, under `error`."),
            "Done": {"Type": "Pass", "End": True},
        }
        command = f"campaign {self.request['action']}"
        comment = f"Transfer, then {command}" if self.transfers else command
        return {"Comment": comment, "StartAt": next(iter(states)), "States": states}

    def _default_key(self) -> str:
        """Made of the event, not of the run, so that a trigger that fires twice starts one campaign."""
        digest = hashlib.sha256(json.dumps(self.request, sort_keys=True).encode()).hexdigest()[:12]
        ends = ["source.id", "source.path", "destination.id", "destination.path"] if self.transfers else []
        return " + ' ' + ".join([f"'flow-{digest}'", *ends, *self._keys_from_input])

    def _call(self, request: Record) -> Record:
        endpoint = self.endpoint
        settings = {"workdir": endpoint.workdir} if endpoint and endpoint.workdir else {}
        arguments = {
            "request": {**request, **settings, "brief": True},
            "campaign": endpoint.campaign if endpoint else "campaign",
        }
        parameters = {
            **_given("endpoint_id", endpoint.id if endpoint else None),
            "tasks": [{**_given("function_id", self.function_id), "kwargs": arguments}],
        }
        if endpoint and endpoint.user_endpoint_config:
            parameters["user_endpoint_config"] = endpoint.user_endpoint_config
        return _action(COMPUTE, parameters, "$.call", CALL_SECONDS, "Check")

    def _transfer_states(self) -> Record:
        data = {"source_path.$": "$.source.path", "destination_path.$": "$.destination.path"}
        manifest = {f"{end}_path.=": f"{end}.path + '{SUFFIX}'" for end in ("source", "destination")}
        wanted = [
            {"Variable": "$.manifest", "IsPresent": True},
            {"Variable": "$.manifest", "BooleanEquals": True},
        ]
        return {
            "HasManifest": {
                "Type": "Choice",
                "Choices": [{"And": wanted, "Next": "TransferWithManifest"}],
                "Default": "Transfer",
            },
            "Transfer": _transfer([data]),
            "TransferWithManifest": _transfer([data, manifest]),
        }

    def input_schema(self) -> Record:
        known = {"endpoint_id": self.endpoint, "function_id": self.function_id}
        unknown = [name for name, value in known.items() if value is None]
        properties: Record = {
            name: _text(_INPUT_DESCRIPTIONS[name]) for name in (*unknown, *self._keys_from_input)
        }
        if self.transfers:
            properties |= {
                "source": _place("What to transfer"),
                "destination": _place("Where to, on the site"),
            }
        required = list(properties)
        if self.transfers:
            about = f"Whether PATH{SUFFIX} lies beside the source, as it does beside any artifact"
            properties["manifest"] = {"type": "boolean", "default": False, "description": about}
        if not self._is_repair:
            properties["key"] = _text("Runs with one key act once. By default it is made of the other inputs")
        return {
            "type": "object",
            "required": required,
            "properties": properties,
            "additionalProperties": False,
        }


def _given(name: str, value: str | None) -> Record:
    return {name: value} if value else {f"{name}.$": f"$.{name}"}


def _action(url: str, parameters: Record, result: str, seconds: int, then: str) -> Record:
    return {
        "Type": "Action",
        "ActionUrl": url,
        "Parameters": parameters,
        "ResultPath": result,
        "WaitTime": seconds,
        "ExceptionOnActionFailure": True,
        "Next": then,
    }


def _transfer(items: list[Record]) -> Record:
    parameters = {
        "source_endpoint.$": "$.source.id",
        "destination_endpoint.$": "$.destination.id",
        "DATA": items,
        "sync_level": 3,  # by checksum, so that a second run sends only what differs
        "verify_checksum": True,
    }
    return _action(TRANSFER, parameters, "$.transfer", TRANSFER_SECONDS, "Call")


def _fail(error: str, cause: str) -> Record:
    return {"Type": "Fail", "Error": error, "Cause": cause}


def _text(description: str) -> Record:
    return {"type": "string", "minLength": 1, "description": description}


def _place(title: str) -> Record:
    return {
        "type": "object",
        "title": title,
        "format": "globus-collection",
        "required": ["id", "path"],
        "properties": {"id": {"type": "string", "format": "uuid"}, "path": _PATH},
        "additionalProperties": False,
    }
