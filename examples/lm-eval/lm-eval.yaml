# Needs: pip install 'lm-eval[hf]'
name: lm-eval
stages:
  score:
    command: python score.py computing
    launch: once
    inputs:
      model: {from: "hf://HuggingFaceTB/SmolLM2-135M-Instruct", type: hf-checkpoint}   # or a stage's: sft.hf
    outputs: {scores: metrics}
