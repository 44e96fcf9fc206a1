# Fine-tunes on Polaris a model that was trained on Aurora.
name: tune
site: {name: polaris, account: MyProject}

stages:
  sft:
    recipe: sft
    inputs:
      model: globus://flare/MyProject/shared/base-hf
    with: {steps: 729}
    nodes: 1
    queue: preemptable
    walltime: 2h
