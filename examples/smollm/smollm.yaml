# LoRA SFT at three learning rates on a real model. The best goes on to GRPO.
name: smollm
defaults: {walltime: 1h}

stages:
  tune:
    recipe: sft
    matrix: {with.lr: [1e-4, 1e-3, 1e-2]}
    inputs:
      model: hf://HuggingFaceTB/SmolLM2-135M-Instruct
      data_chats: chats.jsonl
      data_tools: tools.jsonl
      validation: validation.jsonl
    with:
      lora: {rank: 8}
      epochs: 2
      mixture: {data_chats: 2, data_tools: 1}
      chat_template: chatml-tools.jinja
      packing: true
      batch_size: 4
      validate_every: 3
      save_every: 4

  grpo:
    recipe: grpo
    inputs:
      model: {from: tune.hf, best: tune.validation_loss}
      data: questions.jsonl
    with:
      lora: {rank: 8}
      steps: 6
      batch_size: 2
      group_size: 4
      max_new_tokens: 20
      lr: 2e-4
      kl: 0.02
      rewards: {"rewards:relevant": 1, "rewards:finished": 0.5}
