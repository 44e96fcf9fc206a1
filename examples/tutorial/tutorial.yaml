name: tutorial
stages:
  train:
    command: python train.py
    outputs: {model: {type: hf-checkpoint, from: out/final}}
