# A few steps of SFT and GRPO on a real model, small enough for a laptop's CPU.
name: smollm
defaults: {walltime: 20m}

stages:
  sft:
    recipe: sft
    inputs: {model: "hf://HuggingFaceTB/SmolLM2-135M-Instruct", data: sft.jsonl}
    with: {steps: 8, batch_size: 4, lr: 1e-4}

  grpo:
    recipe: grpo
    inputs: {model: sft.hf, data: questions.jsonl}
    with:
      steps: 3
      batch_size: 2
      group_size: 4
      max_new_tokens: 24
      lr: 1e-5
      kl: 0.02
      reward: rewards:short_and_relevant

  score:
    recipe: evaluate
    inputs: {model: grpo.hf, data: questions.jsonl}
    with: {max_new_tokens: 24, reward: "rewards:short_and_relevant"}
