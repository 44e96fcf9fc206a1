"""The real recipes on a real Slurm under seeded faults: `make soak`."""
