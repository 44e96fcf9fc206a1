"""What the Slurm and PBS clients both work out about a request's nodes."""

from campaign_providers.jobs import JobRequest


def may_shrink(request: JobRequest) -> bool:
    return (request.fewest_nodes or request.nodes) < request.nodes


def short_name(host: str) -> str:
    return host.partition(".")[0].lower()
