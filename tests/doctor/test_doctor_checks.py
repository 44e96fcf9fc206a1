"""The doctor's plan on the built-in sites, and its checks of hardware that the tests do not have."""

import pytest

from campaign.doctor.checks import Examination
from campaign.doctor.device_checks import device_checks
from campaign.doctor.stage import STAGE, DoctorOptions, doctor_plan
from campaign.doctor.verdict import scrub
from campaign.spec.changes import alters_allocation
from campaign.spec.queues import choose_queue
from campaign.spec.site import Site
from campaign.spec.stage import Stage


@pytest.mark.parametrize("site", ["aurora", "polaris"])
def test_it_takes_two_nodes_and_swaps_within_the_debug_queue(tmp_path, site):
    planned = doctor_plan(
        tmp_path, DoctorOptions(site=site, overrides=["site.account=P", "site.queue=debug"])
    )
    first, updated = planned.stage, planned.updated().stages[STAGE]
    assert [(stage.nodes, stage.spares, choose_queue(stage)[0]) for stage in (first, updated)] == [
        (2, 0, "debug"),
        (1, 1, "debug"),
    ]
    assert not alters_allocation(first, updated)


def test_it_takes_one_node_of_a_cluster_of_unknown_size(tmp_path):
    assert doctor_plan(tmp_path, DoctorOptions(site="slurm")).stage.nodes == 1


def test_it_tells_nobody_and_runs_no_drill_whatever_the_site_says(tmp_path):
    site = tmp_path / "site.yaml"
    site.write_text("scheduler: slurm\ndefaults: {notify: page-me, drill: [5], spares: 3, launch: once}")
    stage = doctor_plan(tmp_path, DoctorOptions(site=str(site))).stage
    assert (stage.notify.command, stage.drill, stage.spares, stage.launch) == (None, (), 0, "ranks")


def outcomes(**changes):
    """Of two nodes with two GPUs each."""
    healthy = {
        "environment": {"torch": "/torch"},
        **{"reached": "done", "torch": "2.9", "backend": "nccl", "flops": 1e14, "wrong_on": ""},
        **{"device": "cuda", "device_name": "A100", "device_count": 2, "checkpointer_seconds": 1},
        **{
            "bandwidth": 2e10,
            "payload": 10**9,
            "tcp_bytes": 5000,
            "rdma": ["cxi0"],
            "checkpointer_loaded": True,
        },
    }
    reports = [
        {"phase": phase, "attempt": attempt, "rank": rank, "host": f"n{rank // 2}"}
        | {"device_identity": str(rank % 2), **healthy, **changes}
        for attempt, phase in enumerate(["kill", "hang"])
        for rank in range(4)
    ]
    site = Site(scheduler="slurm", launcher="srun", devices_per_node=2)
    seen = Examination(Stage(name=STAGE, site=site, ranks_per_node=2), [], reports)
    return {check.name: check.outcome for check in device_checks(seen) if check.outcome != "ok"}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, {}),
        ({"tcp_bytes": 10**9}, {"an all-reduce uses the fast network": "failed"}),
        ({"tcp_bytes": 10**9, "rdma": []}, {"an all-reduce uses the fast network": "impossible"}),
        ({"tcp_bytes": None}, {"an all-reduce uses the fast network": "impossible"}),
        ({"device_identity": "0"}, {"each rank has an accelerator": "failed"}),
        ({"checkpointer_loaded": False}, {"our checkpointer saves and loads": "failed"}),
    ],
)
def test_faults_of_accelerators_and_their_network(changes, expected):
    assert outcomes(**changes) == expected


@pytest.mark.parametrize(
    "text",
    [
        "export HF_TOKEN='s3cr3t value'",
        "login --api-key s3cr3t",
        "Authorization: Bearer s3cr3t",
        '{"password": "s3cr3t"}',
        "401 for hf_s3cr3t0123456789abcdef",
        "the value is s3cr3t-of-mine",
    ],
)
def test_secrets_are_taken_out(text):
    assert "s3cr3t" not in scrub(text, {"MY_SECRET": "s3cr3t-of-mine"})
