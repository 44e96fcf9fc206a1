# TRL's own command: SFT of the whole model, then DPO with LoRA. Drop `--use_cpu --bf16 false` on GPUs.
name: trl
defaults: {walltime: 20m, launch: once}

stages:
  prepare:
    function: prepare:write_all
    outputs: {model: hf-checkpoint, answers: dataset, preferences: dataset}

  sft:
    command: >-
      trl sft --model_name_or_path "$CAMPAIGN_INPUT_MODEL" --dataset_name "$CAMPAIGN_INPUT_DATA"
      --output_dir sft --max_steps 100 --learning_rate 1e-2 --use_cpu --bf16 false
    inputs: {model: prepare.model, data: prepare.answers}
    outputs: {model: {type: hf-checkpoint, from: sft}}

  dpo:
    command: >-
      trl dpo --model_name_or_path "$CAMPAIGN_INPUT_MODEL" --dataset_name "$CAMPAIGN_INPUT_DATA"
      --output_dir dpo --max_steps 30 --learning_rate 1e-3 --use_peft --lora_r 4 --use_cpu --bf16 false
    inputs: {model: sft.model, data: prepare.preferences}
    outputs: {lora: {type: hf-checkpoint, from: dpo}}
