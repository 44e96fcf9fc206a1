"""The Parsl providers, and Parsl's own read as sites."""

import subprocess
import sys

import pytest

from campaign.spec.site import Site
from campaign_providers.stock import site_from_provider
from tests.providers.bench import fake_client, on
from tests.support.waiting import wait_for

# Importing Parsl is slow, so it happens in the tests and not while they are collected.
ORDINARY_CONFIG = """
import parsl
from campaign_providers.parsl_providers import LocalJobProvider

@parsl.python_app
def greeting():
    import os
    return os.environ["GREETING"]

provider = LocalJobProvider(worker_init="export GREETING=hello")
executor = parsl.HighThroughputExecutor(provider=provider, address="127.0.0.1", max_workers_per_node=1)
with parsl.load(parsl.Config(executors=[executor], initialize_logging=False)):
    print(greeting().result())
print(*(status.status_name for status in provider.status(list(provider.resources))))
"""


def provider_for(bench, **options):
    from campaign_providers import parsl_providers

    name = {"local": "LocalJobProvider", "slurm": "SlurmJobProvider", "pbs": "PBSJobProvider"}[bench.kind]
    provider = getattr(parsl_providers, name)(**options)
    provider.script_dir = str(bench.folder)
    return provider


def states(provider, *jobs):
    return [status.status_name for status in provider.status(jobs)]


@on("local", "slurm", "pbs")
def test_blocks_depend_fail_and_are_cancelled_from_another_provider(bench, monkeypatch):
    from parsl.launchers import SimpleLauncher

    monkeypatch.chdir(bench.folder)
    provider = provider_for(bench, launcher=SimpleLauncher(), worker_init="export CODE=3")
    first = provider.submit("sleep 300", 1, "a block")
    second = provider.submit("echo oops; exit $CODE", 1, after=first, exclude=["unheard-of"])
    wait_for(lambda: states(provider, first, second) == ["RUNNING", "PENDING"], "the first block")
    assert provider_for(bench).cancel([first]) == [True]
    wait_for(lambda: states(provider, first, second) == ["CANCELLED", "FAILED"], "both blocks to end")
    (status,) = provider.status([second])
    assert (status.exit_code, status.stdout) == (3, "oops\n")


@on("pbs")
def test_silence_keeps_the_last_state_and_a_refusal_raises(bench):
    from parsl.providers.errors import SubmitException

    bench.cluster.outage = False
    provider = provider_for(bench)
    job = provider.submit("sleep 300", 1)
    wait_for(lambda: states(provider, job) == ["RUNNING"], "the block")
    bench.cluster.outage = True
    assert states(provider, job, "999") == ["RUNNING", "UNKNOWN"]
    assert provider.cancel([job]) == [False]
    with pytest.raises(SubmitException, match="cannot connect"):
        provider.submit("true", 1)


@pytest.mark.slow
def test_an_ordinary_config_runs_an_app(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", sys.executable.rpartition("/")[0], prepend=":")
    (tmp_path / "app.py").write_text(ORDINARY_CONFIG)
    run = subprocess.run([sys.executable, "app.py"], cwd=tmp_path, capture_output=True, text=True)
    assert run.stdout.split() == ["hello", "CANCELLED"], run.stderr


def test_parsls_own_providers_become_sites(tmp_path, monkeypatch):
    from parsl.providers import LocalProvider, PBSProProvider, SlurmProvider

    from campaign_providers.parsl_providers import PBSJobProvider

    fake_client(tmp_path, monkeypatch, "sacct", "exit 1")  # SlurmProvider runs it when it is made
    slurm = SlurmProvider(
        "gpu",
        "proj",
        constraint="a100",
        nodes_per_block=4,
        mem_per_node=200,
        walltime="36:00:30",
        scheduler_options="# ours\n#SBATCH -c 32  # cores",
        worker_init="module load x\nsource y",
    )
    assert site_from_provider(slurm) == (
        {
            "name": "slurm",
            "scheduler": "slurm",
            "account": "proj",
            "queue": "gpu",
            "directives": ["-c 32", "--exclusive", "--constraint=a100", "--mem=200g"],
            "setup": ["module load x", "source y"],
        },
        {"nodes": 4, "walltime": 36 * 3600 + 30},
    )
    options = {"queue": "prod", "scheduler_options": "#PBS -l filesystems=home", "walltime": "1:00:00"}
    stock = site_from_provider(PBSProProvider(select_options="system=polaris", cpus_per_node=64, **options))
    assert stock == site_from_provider(PBSJobProvider(select_options="ncpus=64:system=polaris", **options))
    assert Site(**stock[0]).directives == ("-l filesystems=home",)
    assert site_from_provider(LocalProvider()) == ({"name": "local", "scheduler": "local"}, {"nodes": 1})


def test_other_providers_are_named_in_the_error():
    from parsl.providers import SlurmProvider, TorqueProvider

    with pytest.raises(TypeError, match="cannot run on TorqueProvider; pass an instance"):
        site_from_provider(TorqueProvider())
    with pytest.raises(TypeError, match="the class SlurmProvider"):
        site_from_provider(SlurmProvider)
