"""Keep one job's variables out of the next."""

import os

LOCAL_JOB = "CAMPAIGN_LOCAL_JOB"  # set in every process of a local job

_JOB_PREFIXES = ("SLURM_", "SLURMD_", "SRUN_", "SBATCH_", "PMI_", "PMIX_", "PALS_", "OMPI_COMM_WORLD_")
_SITE_SETTINGS = {"SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_MPI_TYPE"}
_DEFAULTS = {"SBATCH_ACCOUNT", "SBATCH_PARTITION", "SBATCH_QOS", "SBATCH_RESERVATION"}
_PBS_JOB = {"PBS_JOBID", "PBS_JOBNAME", "PBS_NODEFILE", "PBS_ENVIRONMENT", "PBS_JOBCOOKIE", "PBS_DPREFIX"}
_SET_FOR_EACH_JOB = {"CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "ZE_AFFINITY_MASK"}


def client_environment() -> dict[str, str]:
    """This process's environment without what describes its own job or changes a client's behaviour."""
    env = {}
    in_slurm_job = "SLURM_JOB_ID" in os.environ
    for name, value in os.environ.items():
        leaks = (
            name.startswith((*_JOB_PREFIXES, "SQUEUE_", "SCANCEL_", "SINFO_", "SACCT_"))
            or name in _PBS_JOB
            or name == LOCAL_JOB
            or (in_slurm_job and name in _SET_FOR_EACH_JOB)
        )
        if not leaks or name in _SITE_SETTINGS or name in _DEFAULTS:
            env[name] = value
    return env


def in_local_job() -> bool:
    """A local job inherits the variables of an enclosing batch job, which is then not its allocation."""
    return LOCAL_JOB in os.environ
