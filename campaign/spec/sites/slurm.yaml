# Any Slurm cluster. Requests are passed on unchecked.
scheduler: slurm
launcher: srun
