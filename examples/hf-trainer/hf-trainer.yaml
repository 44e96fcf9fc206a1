# A Hugging Face Trainer script that knows nothing of the campaign, and does not even resume by itself.
name: hf-trainer
defaults:
  walltime: 10m
  outputs: {model: {type: hf-checkpoint, from: out/final}}

stages:
  train:
    command: python train.py 200 4
    drill: [80]                # crash once, to show the resume

  branch:                      # the same script, on more data, from the weights of step 75
    command: python train.py 20 8
    inputs: {start_from: {from: train@75, type: hf-checkpoint}}
