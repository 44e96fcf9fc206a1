# torchtitan pretraining, and an annealing branch. Neither the configuration nor its flags know of the campaign.
# With accelerators, write `python -m torchtitan.train` for `python on_cpu.py`.
name: torchtitan
defaults:
  walltime: 20m

stages:
  data:
    command: python make_data.py "$CAMPAIGN_OUTPUT_SUMS"
    launch: once
    outputs: {sums: dataset}

  pretrain:
    command: SUMS="$CAMPAIGN_INPUT_SUMS" python on_cpu.py --module tiny_llama --config pretrain
    ranks_per_node: 2
    inputs: {sums: data}
    outputs:
      weights: {type: dcp-checkpoint, from: outputs/checkpoint/step-40}
    drill: [25]                # crash once at step 25, to show the resume

  anneal:                      # torchtitan would not save step 30, so the job orders it
    command: SUMS="$CAMPAIGN_INPUT_SUMS" python on_cpu.py --module tiny_llama --config anneal --output-dir annealed
    ranks_per_node: 2
    inputs: {sums: data, start_from: pretrain@30}
    outputs:
      weights: {type: dcp-checkpoint, from: annealed/checkpoint/step-10}
