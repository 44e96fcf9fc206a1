# Pretrain, SFT and GRPO as one campaign.
#
#   campaign run auroragpt.yaml                       on this machine, in about two minutes
#   campaign run auroragpt.yaml --set site=slurm      on a Slurm cluster
#   campaign run auroragpt.yaml --profile drill       with three crashes on three hosts
#   campaign check auroragpt.yaml --profile aurora    the job scripts at true size
#
# By default a tiny Llama learns to sort six digits. The SFT teacher is flawed on purpose: it often drops
# repeated digits. GRPO, rewarded only for a right answer, repairs that, as the two evaluations show.

name: auroragpt
site: local
defaults: {walltime: 10m}

stages:
  data:
    function: campaign_recipes.demo:write_data
    launch: once
    outputs: {pretrain: dataset, sft: dataset, grpo: dataset, test: dataset}

  pretrain:
    recipe: pretrain
    nodes: 2
    inputs: {data: data.pretrain}
    with: {steps: 400}

  sft:
    recipe: sft
    inputs: {model: pretrain.hf, data: data.sft}
    with: {steps: 729}                  # commits checkpoint-729-hf

  grpo:
    recipe: grpo
    inputs: {model: sft.hf, data: data.grpo}
    with: {steps: 150}

  eval-sft:
    recipe: evaluate
    inputs: {model: sft.hf, data: data.test}

  eval-grpo:
    recipe: evaluate
    inputs: {model: grpo.hf, data: data.test}

profiles:
  # SFT is aborted on three hosts in turn, and ends with the same weights as an undisturbed run.
  drill:
    stages:
      sft:
        spares: 3
        drill:
          - {step: 200, fault: abort}
          - {step: 400, fault: abort}
          - {step: 600, fault: abort}

  # Before running either of these, put in your account, your data and your tokenizer.
  aurora:
    site: {name: aurora, account: MyProject}
    stages:
      data: null
      pretrain:                         # 2B parameters, 2.5T tokens
        nodes: 256
        spares: 2%
        pack: true
        walltime: 12h
        queue: prod
        inputs: {data: /flare/MyProject/data/pretrain}
        with:
          config: &llama-2b
            model_type: llama
            vocab_size: 256000
            hidden_size: 2048
            intermediate_size: 11008
            num_hidden_layers: 12
            num_attention_heads: 16
            num_key_value_heads: 4
            max_position_embeddings: 8192
          tokenizer: /flare/MyProject/tokenizer
          steps: 100000
          batch_size: 3072
          seq_len: 8192
          lr: 3e-4
          betas: [0.9, 0.95]
          weight_decay: 0.1
          schedule: wsd
          activation_checkpointing: true    # so that it fits where torch has no fused attention for XPUs
          shards: 12                    # shard within a node, replicate across nodes
      pretrain-20b:                     # 20B parameters, 2.5T tokens
        recipe: pretrain
        nodes: 512
        spares: 10
        pack: true
        walltime: 12h
        queue: prod
        inputs: {data: /flare/MyProject/data/pretrain}
        with:
          config: &llama-20b
            model_type: llama
            vocab_size: 256000
            hidden_size: 5120
            intermediate_size: 14336
            num_hidden_layers: 64
            num_attention_heads: 40
            num_key_value_heads: 8
            max_position_embeddings: 8192
          tokenizer: /flare/MyProject/tokenizer
          steps: 100000
          batch_size: 3072
          seq_len: 8192
          lr: 1.5e-4
          betas: [0.9, 0.95]
          weight_decay: 0.1
          schedule: wsd
          tensor_parallel: 2
          shards: 32
          activation_checkpointing: true
      sft:                              # only debug-scaling takes 32 nodes: a chain of one-hour jobs
        nodes: 32
        spares: 3
        walltime: 1h
        queue: debug-scaling
        inputs: {model: pretrain.hf, data: /flare/MyProject/data/sft}
        with: {steps: 729, batch_size: 768, seq_len: 4096, lr: 2e-5, shards: 12}
      grpo:
        nodes: 8
        spares: 1
        walltime: 12h
        queue: capacity
        inputs: {model: sft.hf, data: /flare/MyProject/data/grpo}
        with: {steps: 1000, batch_size: 96, max_new_tokens: 512, lr: 1e-6, kl: 0.02, shards: 12}
      eval-sft:
        walltime: 1h
        queue: debug
        inputs: {model: sft.hf, data: /flare/MyProject/data/test}
      eval-grpo:
        walltime: 1h
        queue: capacity
        inputs: {model: grpo.hf, data: /flare/MyProject/data/test}

  polaris:
    site: {name: polaris, account: MyProject}
    stages:
      data: null
      pretrain:                         # 2B parameters, 420B tokens
        nodes: 128
        spares: 2%
        pack: true
        walltime: 24h
        queue: prod
        inputs: {data: /eagle/MyProject/data/pretrain}
        with:
          config: *llama-2b
          tokenizer: /eagle/MyProject/tokenizer
          steps: 100000
          batch_size: 1024
          seq_len: 4096
          lr: 3e-4
          betas: [0.9, 0.95]
          weight_decay: 0.1
          schedule: wsd
          shards: 16
          activation_checkpointing: true
      pretrain-20b:                     # 20B parameters, 420B tokens
        recipe: pretrain
        nodes: 256
        spares: 2%
        pack: true
        walltime: 24h
        queue: prod
        inputs: {data: /eagle/MyProject/data/pretrain}
        with:
          config: *llama-20b
          tokenizer: /eagle/MyProject/tokenizer
          steps: 100000
          batch_size: 1024
          seq_len: 4096
          lr: 1.5e-4
          betas: [0.9, 0.95]
          weight_decay: 0.1
          schedule: wsd
          tensor_parallel: 4
          shards: 32
          activation_checkpointing: true
      sft:
        nodes: 32
        spares: 3
        walltime: 6h
        queue: prod
        inputs: {model: pretrain.hf, data: /eagle/MyProject/data/sft}
        with: {steps: 729, batch_size: 768, seq_len: 4096, lr: 2e-5, shards: 16, activation_checkpointing: true}
      grpo:
        nodes: 12
        spares: 1
        walltime: 3h
        queue: prod
        inputs: {model: sft.hf, data: /eagle/MyProject/data/grpo}
        with: {steps: 1000, batch_size: 96, max_new_tokens: 512, lr: 1e-6, kl: 0.02, shards: 16}
      eval-sft:
        walltime: 1h
        queue: debug
        inputs: {model: sft.hf, data: /eagle/MyProject/data/test}
      eval-grpo:
        walltime: 1h
        queue: debug
        inputs: {model: grpo.hf, data: /eagle/MyProject/data/test}
