"""The two ways to log in, through the SDK's own flows."""

import builtins
import re
from urllib.parse import parse_qs, urlsplit

import pytest

from campaign.cli.remote.setup import login
from campaign.remote.client import Compute
from campaign.remote.errors import LoginNeeded
from campaign.remote.transfer_client import GlobusTransfer
from tests.remote.stand_in import FAR, TOKEN


@pytest.fixture
def browser(globus, monkeypatch, capsys):
    """A user with no client credentials, who follows each link and pastes its code. Returns the links."""
    links = []

    def paste(prompt):
        links.append(re.findall(r"http\S+authorize\S+", capsys.readouterr().out)[-1])
        return parse_qs(urlsplit(links[-1]).query)["scope"][0]

    monkeypatch.setattr(builtins, "input", paste)
    monkeypatch.delenv("GLOBUS_COMPUTE_CLIENT_ID")
    monkeypatch.delenv("GLOBUS_COMPUTE_CLIENT_SECRET")
    return links


def unattended():
    return Compute(interactive=False, say=print).register(), GlobusTransfer().kind(FAR, "/")


def test_a_login_lasts_until_it_is_revoked_and_nothing_unattended_prompts(globus, browser, capsys):
    with pytest.raises(LoginNeeded, match="campaign remote login"):
        unattended()
    login()
    assert unattended()[1] == "dir"
    globus.revoked = True
    with pytest.raises(LoginNeeded, match=r"expired.*campaign remote login") as caught:
        unattended()
    login()
    assert unattended()[1] == "dir"
    assert len(browser) == 2
    assert TOKEN not in str(caught.value) + capsys.readouterr().out


def test_a_collections_consent_is_asked_for_at_login(globus, browser):
    login()
    globus.needs_consent.add(FAR)
    with pytest.raises(LoginNeeded, match="lacks a consent"):
        unattended()
    login()
    assert FAR in browser[-1]
    assert unattended()[1] == "dir"


def test_a_client_consents_for_itself(globus):
    globus.needs_consent.add(FAR)
    assert unattended()[1] == "dir"


def test_a_wrong_secret(globus, monkeypatch):
    monkeypatch.setenv("GLOBUS_COMPUTE_CLIENT_SECRET", "mistyped")
    with pytest.raises(LoginNeeded, match="check GLOBUS_COMPUTE_CLIENT_ID") as caught:
        unattended()
    assert "mistyped" not in str(caught.value)
