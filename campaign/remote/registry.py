"""The function's source, and the id under which this user has registered it."""

import hashlib
import inspect
import os
from pathlib import Path

from campaign.base.disk import read_record, write_record
from campaign.base.storage import optional
from campaign.remote.config import state_folder
from campaign.remote.function import campaign_remote

NAME = campaign_remote.__name__
SERVICE_URL = "GLOBUS_SDK_SERVICE_URL_COMPUTE"


def source() -> str:
    return inspect.getsource(campaign_remote)


def _id_file() -> Path:
    """An id holds for one text, one service and one identity."""
    variables = (SERVICE_URL, "GLOBUS_SDK_ENVIRONMENT", "GLOBUS_COMPUTE_CLIENT_ID")
    context = "\n".join([source(), *(os.environ.get(name, "") for name in variables)])
    return state_folder() / f"function-{hashlib.sha256(context.encode()).hexdigest()[:16]}.json"


def known_id() -> str | None:
    return (read_record(_id_file()) or {}).get("id")


def remember(function_id: str) -> None:
    with optional("remember the function's id"):  # then it is registered again next time
        state_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        write_record(_id_file(), {"id": function_id})
