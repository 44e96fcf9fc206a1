# Needs: pip install wandb tensorboard torch
name: tracking
stages:
  train:
    command: python train.py
    env: {WANDB_MODE: offline}   # to upload: --set train.env.WANDB_MODE=online
    outputs: {result: metrics}
    drill: [25]                  # crash once at step 25
