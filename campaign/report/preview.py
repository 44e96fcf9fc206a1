"""Shows the jobs that a plan would submit, with scripts made by the same code that submits them."""

from pathlib import Path

from campaign.base.disk import Record
from campaign.base.errors import BadInput
from campaign.chain.submit import slot_request
from campaign.journal.layout import RunDir, job_name
from campaign.journal.stage_version import StageVersion
from campaign.plan.own_folders import keep_apart
from campaign.plan.start_from import check_start_from
from campaign.plan.submitter import carried_variables, submitter_environment
from campaign.plan.write import refuse_places_in_run
from campaign.report.costs import budget_warnings
from campaign.spec.changes import describe_input
from campaign.spec.queues import choose_queue
from campaign.spec.requests import warnings
from campaign.spec.stage import Plan
from campaign_providers.clients import scheduler_client
from campaign_providers.jobs import Refused


def preview(plan: Plan, directory: Path) -> Record:
    run, folder = RunDir(directory), str(plan.folder)
    shell = {"base_env": carried_variables(), "submitter": submitter_environment()}
    campaign_id = run.tag if run.find_identity() else "xxxxxxxx"  # drawn when it first runs
    stages, apart = {}, keep_apart(plan.stages, plan.folder, {})
    doubts = [check_start_from(stage, plan.folder) for stage in plan.stages.values()]
    for name, stage in plan.running.items():
        refuse_places_in_run(run, stage, plan.folder)
        version = StageVersion(stage=stage, origin="file", folder=folder, workdir=folder, **shell)
        request = slot_request(run, version, 1, job_name(plan.name, campaign_id, name, 1))
        try:
            script = scheduler_client(stage.site.scheduler, run.local_jobs).script(request)
        except Refused as error:
            raise BadInput(f"{name}: {error}") from None
        stages[name] = {
            "nodes": stage.nodes,
            "spares": stage.spares,
            "ranks_per_node": stage.ranks_per_node,
            "walltime_s": stage.walltime,
            "queue": choose_queue(stage)[0],
            "node_hours": request.nodes * stage.walltime / 3600,
            "parents": sorted(stage.parents),
            "after": list(stage.after),
            "inputs": {key: describe_input(source) for key, source in stage.inputs.items()},
            "outputs": {key: output.type for key, output in stage.outputs.items()},
            "settings": stage.settings,
            "own_folder": apart.get(name),
            "script": script,
        }
    return {
        "name": plan.name,
        "site": max(plan.running.values(), key=lambda stage: stage.nodes).site.name,
        "node_hours": sum(stage["node_hours"] for stage in stages.values()),
        "budget": plan.budget.node_hours,
        "warnings": [*warnings(plan), *budget_warnings(plan), *filter(None, doubts)],
        "stages": stages,
    }
