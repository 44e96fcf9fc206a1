"""The caller's end: a request goes to an endpoint through Globus Compute, and its reply comes back."""

import logging
import os
import time
import warnings
from collections.abc import Callable
from typing import Any

from globus_compute_sdk import Client
from globus_compute_sdk.errors import SerializationError, TaskExecutionFailed, VersionMismatch
from globus_compute_sdk.serialize import JSONData, PureSourceTextInspect

from campaign.base.disk import Record
from campaign.base.errors import BadInput, CampaignError
from campaign.remote import registry
from campaign.remote.config import Endpoint, config_path
from campaign.remote.errors import GlobusRefused, Unreachable
from campaign.remote.login import globus_app, translating_errors
from campaign.remote.protocol import VERSION

SERVICE = "Globus Compute"
DELIVERIES = 2  # a request whose result is lost is sent again, which its key makes safe
FIRST_PAUSE_SECONDS = 0.5  # the service allows 20 requests in 10 s
LONGEST_PAUSE_SECONDS = 5
QUIET_SECONDS = 20

log = logging.getLogger(__name__)


class _ResultLost(Exception):
    """The service has no result for a task, which may or may not have run."""


class Compute:
    """Registers our one function with Globus Compute, submits a request to it, and polls for the reply."""

    def __init__(self, interactive: bool, say: Callable[[str], None]) -> None:
        self._say = say
        with translating_errors(SERVICE):
            self._client = Client(
                app=globus_app(interactive),
                do_version_check=False,
                code_serialization_strategy=PureSourceTextInspect(),
                data_serialization_strategy=JSONData(),  # type: ignore[no-untyped-call]
            )
            if url := os.environ.get(registry.SERVICE_URL):  # every Globus client but this one reads it
                web = self._client._compute_web_client
                web.v2.base_url = web.v3.base_url = self._client.web_service_address = url
            try:
                self._client.version_check()
            except VersionMismatch:
                raise CampaignError(
                    f"{SERVICE} no longer serves this SDK: pip install --upgrade globus-compute-sdk"
                ) from None

    def register(self, group: str | None = None, public: bool = False) -> str:
        with translating_errors(SERVICE):
            function_id = self._client.register_source_code(
                registry.source(),
                registry.NAME,
                description="Hands one JSON request to `campaign remote handle`.",
                group=group,
                public=public,
            )
        registry.remember(function_id)
        return str(function_id)

    def require_online(self, endpoint: Endpoint) -> None:
        """Refuse an offline endpoint: the service would keep the task, and run it days later."""
        try:
            with translating_errors(SERVICE):
                status = self._client.get_endpoint_status(endpoint.id).get("status")
        except GlobusRefused as error:  # not everyone who may use an endpoint may ask about it
            log.debug("Cannot tell whether the endpoint is online: %s", error)
            return
        if status == "offline":
            raise CampaignError(
                f"the endpoint {endpoint.id} is offline: start it on the site with "
                "`globus-compute-endpoint start NAME`, or ask whoever runs it. Jobs do not need it, and go on"
            )

    def call(self, endpoint: Endpoint, request: Record, timeout: float) -> Record:
        """The site's reply, which may be a refusal."""
        self.require_online(endpoint)
        again = f"repeat the command with --key {request['key']}" if request.get("key") else "try again"
        try:
            for _ in range(DELIVERIES):
                try:
                    return _checked(self._result(self._submit(endpoint, request), timeout))
                except _ResultLost as error:
                    log.debug("The result of a request was lost: %s", error)
                    lost = error
            raise Unreachable(f"the result was lost ({lost})")
        except Unreachable as error:
            safe = ", which does it at most once" if request.get("key") else ""
            raise Unreachable(f"{error}. The request may yet be carried out: {again}{safe}") from None

    def _submit(self, endpoint: Endpoint, request: Record) -> str:
        remembered = None if endpoint.function else registry.known_id()
        function_id = endpoint.function or remembered or self.register()
        try:
            try:
                return self._submit_to(function_id, endpoint, request)
            except GlobusRefused as error:
                if not remembered or error.code not in ("FUNCTION_NOT_FOUND", "FUNCTION_ACCESS_FORBIDDEN"):
                    raise
                log.debug("Registering the function again: %s", error)
                function_id = self.register()  # it was deleted, or another identity has logged in
                return self._submit_to(function_id, endpoint, request)
        except GlobusRefused as error:
            raise _with_advice(error, function_id) from None

    def _submit_to(self, function_id: str, endpoint: Endpoint, request: Record) -> str:
        batch = self._client.create_batch(
            user_endpoint_config=endpoint.user_endpoint_config or None,
            result_serializers=["globus_compute_sdk.serialize.JSONData"],
        )
        batch.add(function_id, (), {"request": request, "campaign": endpoint.campaign})
        with translating_errors(SERVICE):
            return str(self._client.batch_run(endpoint.id, batch)["tasks"][function_id][0])

    def _result(self, task_id: str, timeout: float) -> Any:
        began, pause, told = time.monotonic(), FIRST_PAUSE_SECONDS, False
        while (task := self._task(task_id))["pending"]:
            waited = time.monotonic() - began
            if waited >= timeout:
                raise Unreachable(
                    f"the endpoint has not answered in {timeout:g} s (its task is {task['status']})"
                )
            if waited > QUIET_SECONDS and not told:
                told = True
                self._say(
                    f"Waiting for the endpoint ({task['status']}); its worker may be in the site's queue."
                )
            time.sleep(min(pause, timeout - waited))
            pause = min(1.3 * pause, LONGEST_PAUSE_SECONDS)
        if "result" not in task:
            raise _ResultLost(task.get("reason", "the service has dropped it"))
        return task["result"]

    def _task(self, task_id: str) -> Record:
        try:
            with translating_errors(SERVICE), warnings.catch_warnings():
                warnings.simplefilter("ignore")  # about Python versions, which text and JSON do not mind
                return dict(self._client.get_task(task_id))
        except GlobusRefused as error:
            if error.status == 404:
                raise _ResultLost("the service no longer has the task") from None
            raise
        except SerializationError:
            raise _ResultLost("it cannot be read") from None
        except TaskExecutionFailed as error:
            last = (error.remote_data.strip().splitlines() or [""])[-1][:400]
            # The service passes on Parsl's traceback as text, and gives no code for a lost worker.
            if "WorkerLost" in error.remote_data or "ManagerLost" in error.remote_data:
                raise _ResultLost(f"the endpoint's worker died: {last}") from None
            raise CampaignError(
                f"the endpoint could not run the function: {last}. Check its log and its "
                "`user_endpoint_config`, and that it allows PureSourceTextInspect and JSONData"
            ) from None


def _with_advice(error: GlobusRefused, function_id: str) -> CampaignError:
    if error.code == "FUNCTION_NOT_PERMITTED":
        return CampaignError(
            f"the endpoint does not allow the function {function_id}: have it added to `allowed_functions`, "
            f"or set `function` in {config_path()} to the id that is allowed"
        )
    if error.status == 413:
        return BadInput(f"{error}; list only the code under `source:`, or pass --on-site")
    return CampaignError(f"{error}; check the endpoint's id, `function` and `user_endpoint_config`")


def _checked(reply: Any) -> Record:
    if not isinstance(reply, dict) or "ok" not in reply:
        raise CampaignError(f"the function is not this program's: check `function` in {config_path()}")
    if reply["ok"] and reply.get("version") != VERSION:
        raise CampaignError(
            f"the site answers in version {reply.get('version')} and this release reads version {VERSION}: "
            "install the same parsl-campaign on both sides"
        )
    return reply
