# A DeepSpeed script as it is. It prints nothing, saves into out/ and resumes from there by itself.
name: deepspeed
stages:
  train:
    command: python train.py
    ranks_per_node: 2
    outputs:
      weights: {type: file, from: weights.json}
    drill: [30]                # crash once after step 30, to show the resume
