# An Accelerate script as it is. It prints nothing, saves into out/ and resumes from there by itself.
name: accelerate
stages:
  train:
    command: python train.py
    ranks_per_node: 2
    outputs:
      model: {type: directory, from: final}
    drill: [30]                # crash once after step 30, to show the resume
