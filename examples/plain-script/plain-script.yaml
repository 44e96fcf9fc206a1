name: plain-script
stages:
  train:
    command: python train.py
    outputs: {result: metrics}
    drill: [25]                # crash once at step 25, to show the resume
