name: demo
stages:
  train:
    command: python trainer.py --steps 20 --halfway 10
    nodes: 2
    walltime: 10m
    outputs: {result: metrics}
  next:
    command: python trainer.py
    walltime: 10m
    after: train
    outputs: {result: metrics}
profiles:
  slurm:
    site: slurm
  pbs:
    site: {name: pbs, queues: {workq: {tiers: [{max_nodes: 8, max_walltime: 1h}]}}}
