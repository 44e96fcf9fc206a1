"""The entry that `check` prints works as cron runs it, and mail and hooks work with no job left."""

import os
import re
import shlex
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from campaign.base.errors import BadInput
from campaign.report import timer
from campaign.report.preview import preview
from campaign.spec.changes import alters_allocation, describe_changes
from campaign.spec.load import load_plan
from tests.support.pbs import pbs_cluster


def as_cron_reads(command):
    """Vixie cron's rules: a bare % ends the command, and a backslash escapes % and itself."""
    before_input = re.match(r"(?:\\.|[^%])*", command)[0]
    return re.sub(r"\\([%\\])", r"\1", before_input)


def start_from_cron(entry, home):
    command = as_cron_reads(entry.splitlines()[-1].split(maxsplit=5)[5])
    env = {"HOME": str(home), "LOGNAME": "me", "PATH": "/usr/bin:/bin", "SHELL": "/bin/sh"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "stdin": subprocess.DEVNULL}
    return subprocess.Popen(["/bin/sh", "-c", command], cwd=home, env=env, text=True, **pipes)


def results(*repairs):
    return sorted((repair.communicate()[0], repair.returncode) for repair in repairs)


def plan_of(project, site, **keys):
    project.write({"a": {"command": "true", **keys}}, site=site)
    return load_plan(project.folder / "demo.yaml")


@pytest.fixture
def pbs(project):
    with pbs_cluster(project.root) as cluster:
        project.use(cluster.env)
        yield cluster
        project.close()
    project.close = lambda: None


@given(st.text("a %\\'\"$#`;", max_size=8))
def test_a_word_is_the_same_with_and_without_cron(word):
    quoted = timer._quote(word)
    assert shlex.split(quoted) == shlex.split(as_cron_reads(quoted)) == [word]


@pytest.mark.parametrize(
    ("site", "keys", "table", "why"),
    [
        ({"name": "aurora", "account": "P"}, {"nodes": 256}, "crontab", "PBS holds"),
        ({"name": "polaris", "account": "P"}, {"queue": "debug-scaling"}, "crontab", "no room"),
        ({"name": "frontier", "account": "P"}, {"queue": "debug"}, "crontab", "may not submit"),
        ({"name": "perlmutter", "account": "P"}, {"account": "Q"}, "scrontab", "never start"),
        ("slurm", {}, "crontab", None),
        ("local", {}, "crontab", None),
    ],
)
def test_which_sites_need_a_timer(project, site, keys, table, why):
    found = timer.repair_timer(plan_of(project, site, **keys), ["demo.yaml"])
    assert (found["table"], found["problem"]) == (table, None)
    assert why in " ".join(found["needed"]) if why else not found["needed"]


def test_scrontab_gets_the_queue_the_account_and_the_address(project):
    plan_of(project, {"name": "perlmutter", "account": "m1"}, notify={"mail": "me@example.org"})
    lines = project.cli("check", "demo.yaml").stdout.splitlines()
    assert {"#SCRON -q cron", "#SCRON --account=m1", "#SCRON --mail-user=me@example.org"} <= set(lines)
    stage = plan_of(project, "perlmutter", account="m1").stages["a"]
    frozen_without = stage.model_copy(update={"site": stage.site.model_copy(update={"scrontab": ()})})
    assert describe_changes(frozen_without, stage) == []


def test_an_entry_that_cron_cannot_hold_is_said_to_be_so(project):
    plan = plan_of(project, "pbs")
    assert "too long" in timer.repair_timer(plan, ["x" * 1000])["problem"]
    assert "character" in timer.repair_timer(plan, ["two\nlines"])["problem"]


@pytest.mark.parametrize(
    ("site", "lines"),
    [
        ("slurm", "#SBATCH --mail-type=FAIL\n#SBATCH --mail-user=a@b.org,me\n"),
        ("pbs", "#PBS -m a\n#PBS -M a@b.org,me\n"),
    ],
)
def test_the_scheduler_is_asked_for_mail_and_a_new_address_ends_no_job(project, site, lines):
    plain, mailing = plan_of(project, site), plan_of(project, site, notify={"mail": "a@b.org, me"})
    assert lines in preview(mailing, project.dir)["stages"]["a"]["script"]
    assert not alters_allocation(plain.stages["a"], mailing.stages["a"])


@pytest.mark.parametrize("address", ["me@example.org --wrap=x", "-x", "a,", "a\nb"])
def test_what_is_no_address_is_refused(project, address):
    with pytest.raises(BadInput, match="mail"):
        plan_of(project, "slurm", notify={"mail": address})


@pytest.mark.slow
def test_cron_alone_takes_siblings_through_a_queue_for_one_job(project, pbs):
    pbs.max_queued = 1
    project.dir = project.root / "50% of it's \\\\ $HOME"
    gated = {"command": f"until [ -e {project.root}/$CAMPAIGN_STAGE ]; do sleep 0.05; done"}
    project.write({"a": gated, "b": gated}, site="pbs", notify={"mail": "me"})
    entry = project.cli("check", "demo.yaml", "--dir", project.dir, "--timer").stdout
    assert entry.startswith("MAILTO=me\n*/15 * * * * ")
    project.run("--detach", "--dir", project.dir)
    (project.root / "a").touch()
    project.wait(lambda: not pbs.queue("QHRE"), "the first job to end")
    assert results(*(start_from_cron(entry, project.root) for _ in range(3))) == [("", 0)] * 3
    (project.root / "b").touch()
    assert project.until_settled()["state"] == "done"
    # The first job left b with none, and so asked for its own end to be mailed.
    assert [job.options["m"] for job in pbs.server.jobs.values()] == ["ae", "a"]


def test_from_cron_a_refusal_is_printed_once_and_the_hook_gets_what_setup_exports(project, pbs):
    (project.root / "token").write_text("secret")
    (tool := project.root / "tools" / "tell").parent.mkdir()
    tool.write_text(f'#!/bin/sh\necho "$CAMPAIGN_EVENT $TOKEN" >> {project.root}/told\n')
    tool.chmod(0o755)
    project.use({"PATH": f"{os.environ['PATH']}:{tool.parent}"})
    setup = [f'export TOKEN="$(cat {project.root}/token)"']
    stage = {
        "command": f"until [ -e {project.gate} ]; do sleep 1; done",
        "notify": {"command": "tell", "on": ["stalled"]},
    }
    project.start({"a": stage}, site={"name": "pbs", "chaining": False, "setup": setup})
    entry = project.cli("check", "demo.yaml", "--timer").stdout
    project.wait(lambda: project.state().history.stage("a").attempts, "the job to start")
    pbs.refusal = "the balance is negative"
    (job,) = pbs.server.jobs.values()
    job.process.kill()
    project.wait(lambda: not pbs.queue("QHRE"), "the job to end")
    (said, code), *_ = first = results(start_from_cron(entry, project.root))
    assert ("balance is negative" in said, code) == (True, 1), first
    assert results(start_from_cron(entry, project.root)) == [("", 0)]
    assert (project.root / "told").read_text() == "stalled secret\n"
    pbs.refusal = None
    assert results(start_from_cron(entry, project.root)) == [("", 0)]
    assert project.json("status")["attention"] == []
