"""The few calls to Globus Transfer that moving an artifact takes."""

from typing import Literal, NamedTuple

import globus_sdk

from campaign.base.disk import Record
from campaign.remote.errors import GlobusRefused, Unreachable
from campaign.remote.login import explained, globus_app

SERVICE = "Globus Transfer"
PATIENCE_SECONDS = 30


class TransferProgress(NamedTuple):
    """`stuck` is a task that Globus keeps, and goes on with once its trouble is mended."""

    state: Literal["moving", "stuck", "moved", "failed"]
    trouble: str = ""


class Mover:
    def __init__(self, interactive: bool = False) -> None:
        with explained(SERVICE):
            self._client = globus_sdk.TransferClient(app=globus_app(interactive))
        # Whoever tends the campaign next asks again, so nobody waits long here.
        self._client.retry_config.max_retries = min(self._client.retry_config.max_retries, 1)
        self._client.transport.http_timeout = PATIENCE_SECONDS

    def kind(self, collection: str, path: str) -> str | None:
        """`dir` or `file`; None if there is nothing at the path."""
        try:
            with explained(SERVICE):
                return str(self._client.operation_stat(collection, path)["type"])
        except GlobusRefused as error:
            if error.status == 404 and "Endpoint" not in error.code:
                return None
            raise

    def trouble_with(self, collection: str) -> str | None:
        """Asks for the collection's consent, if it needs one and someone is there to give it."""
        try:
            self.kind(collection, "/")
        except (GlobusRefused, Unreachable) as error:
            return str(error)
        return None

    def submission_id(self) -> str:
        with explained(SERVICE):
            return str(self._client.get_submission_id()["value"])

    def submit(self, trip: Record) -> str:
        """The task's id. Globus makes one task of a submission id, however often it is sent."""
        data = globus_sdk.TransferData(
            trip["source"],
            trip["destination"],
            label=trip["label"],
            submission_id=trip["submission_id"],
            sync_level="checksum",
            verify_checksum=True,
            delete_destination_extra=True,
            fail_on_quota_errors=True,
            notify_on_succeeded=False,
        )
        for item in trip["items"]:
            data.add_item(item["from"], item["to"], recursive=item["recursive"])
        with explained(SERVICE):
            return str(self._client.submit_transfer(data)["task_id"])

    def progress(self, task_id: str) -> TransferProgress:
        try:
            with explained(SERVICE):
                task = self._client.get_task(task_id)
        except GlobusRefused as error:
            if error.status == 404:
                return TransferProgress("failed", f"Globus no longer knows the task {task_id}")
            raise
        fatal = task.get("fatal_error") or {}
        trouble = (
            fatal.get("description") or task.get("nice_status_short_description") or task.get("nice_status")
        )
        if task["status"] == "SUCCEEDED":
            return TransferProgress("moved")
        if task["status"] == "FAILED":
            return TransferProgress(
                "failed", f"the Globus task {task_id} failed ({trouble or 'no reason is given'})"
            )
        if task["status"] == "INACTIVE" or task.get("nice_status") not in (None, "OK", "Queued"):
            return TransferProgress(
                "stuck", f"the Globus task {task_id} is held up ({trouble or 'it is inactive'})"
            )
        return TransferProgress("moving")

    def rename(self, collection: str, old: str, new: str) -> None:
        with explained(SERVICE):
            self._client.operation_rename(collection, oldpath=old, newpath=new)
