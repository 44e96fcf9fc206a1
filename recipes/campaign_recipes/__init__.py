"""Built-in stages: pretrain, sft, grpo and evaluate."""
