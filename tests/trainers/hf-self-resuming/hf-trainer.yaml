# A Hugging Face Trainer script as it is. Only its command line knows about the campaign.
name: hf-trainer
defaults:
  walltime: 10m
  outputs: {model: hf-checkpoint}

stages:
  train:
    command: >-
      python train.py --output_dir "$CAMPAIGN_CHECKPOINTS" --final_dir "$CAMPAIGN_OUTPUT_MODEL"
      --max_steps 200 --learning_rate 3e-3 --logging_steps 10 --save_steps 50 --save_total_limit 2
      --report_to none

  branch:                      # Trainer deletes checkpoint-50 at step 150, so this stage gets a copy
    command: >-
      python train.py --output_dir "$CAMPAIGN_CHECKPOINTS" --final_dir "$CAMPAIGN_OUTPUT_MODEL"
      --init_from "$CAMPAIGN_INPUT_START" --max_stride 8
      --max_steps 20 --learning_rate 1e-3 --logging_steps 10 --report_to none
    inputs: {start: {from: train@50, type: hf-checkpoint}}
