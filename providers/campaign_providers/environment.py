"""Keep one job's variables out of the next."""

import os

LOCAL_JOB = "CAMPAIGN_LOCAL_JOB"  # set in every process of a local job


def in_local_job() -> bool:
    """A local job inherits the variables of an enclosing batch job, which is then not its allocation."""
    return LOCAL_JOB in os.environ


def outside_local_job() -> dict[str, str]:
    """This process's environment, for something that is no part of its local job."""
    return {name: value for name, value in os.environ.items() if name != LOCAL_JOB}
