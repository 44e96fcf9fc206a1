"""Logging in to Globus, and putting its errors into words. Tokens stay in the Compute SDK's own store."""

import contextlib
import os
import platform
import sqlite3
from collections.abc import Iterator
from typing import NoReturn

import globus_sdk
from globus_compute_sdk.sdk.auth.globus_app import DEFAULT_CLIENT_ID
from globus_compute_sdk.sdk.auth.token_storage import get_token_storage
from globus_sdk.gare import GlobusAuthorizationParameters
from globus_sdk.login_flows import LoginFlowManager
from globus_sdk.token_storage import TokenValidationError

from campaign.base.errors import BadInput, CampaignError
from campaign.remote.errors import GlobusRefused, LoginNeeded, Unreachable

CLIENT_ID, CLIENT_SECRET = "GLOBUS_COMPUTE_CLIENT_ID", "GLOBUS_COMPUTE_CLIENT_SECRET"


def _login_needed(why: str) -> LoginNeeded:
    if os.environ.get(CLIENT_SECRET):
        return LoginNeeded(
            f"Globus does not accept the client ({why}): check {CLIENT_ID} and {CLIENT_SECRET}"
        )
    return LoginNeeded(
        f"the Globus login on {platform.node()} {why}: run `campaign remote login` there, "
        f"or set {CLIENT_ID} and {CLIENT_SECRET}"
    )


class _NoPromptLogin(LoginFlowManager):
    """Raises in place of a login prompt, which would wait for ever under cron or in a background thread."""

    def __init__(self) -> None:
        pass

    def run_login_flow(self, auth_parameters: GlobusAuthorizationParameters) -> NoReturn:
        raise _login_needed("is missing, has expired or lacks a consent")


def globus_app(interactive: bool) -> globus_sdk.GlobusApp:
    """Client credentials if the environment has them, else the user's browser login."""
    client, secret = os.environ.get(CLIENT_ID), os.environ.get(CLIENT_SECRET)
    if secret and not client:
        raise BadInput(f"{CLIENT_SECRET} is set and {CLIENT_ID} is not: set both, or neither")
    config = globus_sdk.GlobusAppConfig(
        token_storage=get_token_storage(),
        request_refresh_tokens=True,
        auto_redrive_gares=True,  # asks for a collection's consent when Globus says that it needs one
        login_flow_manager=None if interactive or secret else _NoPromptLogin(),
    )
    name = f"campaign on {platform.node()}"
    if secret:
        return globus_sdk.ClientApp(name, client_id=client, client_secret=secret, config=config)
    return globus_sdk.UserApp(name, client_id=client or DEFAULT_CLIENT_ID, config=config)


def log_in() -> None:
    """For Compute and Transfer at once, whether or not the stored login still seems good."""
    with translating_errors("Globus Auth"):
        app = globus_app(interactive=True)
        for client in (globus_sdk.ComputeClientV3, globus_sdk.TransferClient):
            client(app=app)  # adds its scopes
        try:
            app.login(force=True)
        except EOFError:
            raise LoginNeeded("the login needs a terminal, to paste a code into") from None


@contextlib.contextmanager
def translating_errors(service: str) -> Iterator[None]:
    """Turns the SDK's errors into ours. Theirs hold the request, and so a token, and are dropped."""
    try:
        yield
    except globus_sdk.GlobusAPIError as error:
        raise _explain(service, error) from None
    except globus_sdk.NetworkError:
        raise Unreachable(
            f"cannot reach {service}: check the network and https_proxy, and try again"
        ) from None
    except TokenValidationError:
        raise _login_needed("is no longer valid") from None
    except sqlite3.Error as error:
        raise LoginNeeded(
            f"cannot use Globus's token store ({error}): "
            "set GLOBUS_COMPUTE_USER_DIR to a private folder on a file system that has locks"
        ) from None


def _explain(service: str, error: globus_sdk.GlobusAPIError) -> CampaignError:
    status, code = error.http_status, str(error.code or "")
    body = error.raw_json or {}
    said = " ".join(str(error.message or body.get("reason") or error.http_reason).split())[:400]
    if status == 429:
        return Unreachable(f"{service} limits the rate of requests, and the limit is reached: wait a minute")
    if status >= 500:
        return Unreachable(f"{service} has a problem ({status}: {said}): try again later")
    if status == 401 or isinstance(error, globus_sdk.AuthAPIError):
        return _login_needed("has expired or was revoked")
    return GlobusRefused(
        f"{service} refused ({' '.join(filter(None, (str(status), code)))}): {said}", status, code
    )
