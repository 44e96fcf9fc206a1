name: count
site: spool
stages:
  train:
    recipe: count
    with: {steps: 100}
    nodes: 2
    checkpoints: {layout: snapshots}
