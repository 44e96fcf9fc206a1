"""A thin client for Globus Transfer: stat, submit, poll and rename."""

import globus_sdk

from campaign.base.disk import Record
from campaign.remote.errors import GlobusRefused, Unreachable
from campaign.remote.login import globus_app, translating_errors
from campaign.remote.transfer_attempts import TransferProgress

SERVICE = "Globus Transfer"
TIMEOUT_SECONDS = 30


class GlobusTransfer:
    """Makes the calls, and raises our own errors in place of the SDK's."""

    def __init__(self, interactive: bool = False) -> None:
        with translating_errors(SERVICE):
            self._client = globus_sdk.TransferClient(app=globus_app(interactive))
        # Few retries and a short timeout, since the next call of `advance_transfers` asks again.
        self._client.retry_config.max_retries = min(self._client.retry_config.max_retries, 1)
        self._client.transport.http_timeout = TIMEOUT_SECONDS

    def kind(self, collection: str, path: str) -> str | None:
        """`dir` or `file`; None if there is nothing at the path."""
        try:
            with translating_errors(SERVICE):
                return str(self._client.operation_stat(collection, path)["type"])
        except GlobusRefused as error:
            if error.status == 404 and "Endpoint" not in error.code:
                return None
            raise

    def problem_with(self, collection: str) -> str | None:
        """Asks for the collection's consent, if it needs one and someone is there to give it."""
        try:
            self.kind(collection, "/")
        except (GlobusRefused, Unreachable) as error:
            return str(error)
        return None

    def submission_id(self) -> str:
        with translating_errors(SERVICE):
            return str(self._client.get_submission_id()["value"])

    def submit(self, attempt: Record) -> str:
        """The task's id. Globus makes one task of a submission id, however often it is sent."""
        data = globus_sdk.TransferData(
            attempt["source"],
            attempt["destination"],
            label=attempt["label"],
            submission_id=attempt["submission_id"],
            sync_level="checksum",
            verify_checksum=True,
            delete_destination_extra=True,
            fail_on_quota_errors=True,
            notify_on_succeeded=False,
        )
        for item in attempt["items"]:
            data.add_item(item["from"], item["to"], recursive=item["recursive"])
        with translating_errors(SERVICE):
            return str(self._client.submit_transfer(data)["task_id"])

    def progress(self, task_id: str) -> TransferProgress:
        try:
            with translating_errors(SERVICE):
                task = self._client.get_task(task_id)
        except GlobusRefused as error:
            if error.status == 404:
                return TransferProgress("failed", f"Globus no longer knows the task {task_id}")
            raise
        fatal = task.get("fatal_error") or {}
        problem = (
            fatal.get("description") or task.get("nice_status_short_description") or task.get("nice_status")
        )
        if task["status"] == "SUCCEEDED":
            return TransferProgress("succeeded")
        if task["status"] == "FAILED":
            return TransferProgress(
                "failed", f"the Globus task {task_id} failed ({problem or 'no reason is given'})"
            )
        if task["status"] == "INACTIVE" or task.get("nice_status") not in (None, "OK", "Queued"):
            return TransferProgress(
                "stuck", f"the Globus task {task_id} is held up ({problem or 'it is inactive'})"
            )
        return TransferProgress("active")

    def rename(self, collection: str, old: str, new: str) -> None:
        with translating_errors(SERVICE):
            self._client.operation_rename(collection, oldpath=old, newpath=new)
