# A Lightning script as it is, with a bare fit(). Neither it nor its command line knows about the campaign.
name: lightning
defaults:
  walltime: 10m
  outputs: {model: {type: file, from: out/model.ckpt}}

stages:
  train:
    command: python train.py

  cool-down:                   # starts with the weights of step 120, which the script itself never saves
    command: python train.py --lr 0.002 --epochs 1
    inputs: {start_from: train@120}
