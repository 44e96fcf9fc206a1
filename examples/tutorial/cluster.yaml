name: on-cluster
site: {name: slurm, account: MyProject}
stages:
  train:
    command: python train.py
    outputs: {model: {type: hf-checkpoint, from: out/final}}
    nodes: 2
    spares: 1
    walltime: 30m
