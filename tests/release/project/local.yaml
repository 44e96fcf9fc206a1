name: demo
notify: {command: 'cat >> "$CAMPAIGN_DIR/notifications.txt"'}
stages:
  prepare:
    function: prepare:write_rows
    with: {count: 100}
    outputs: {rows: dataset}
  pretrain:
    recipe: pretrain
    preload: [halfway]
    inputs: {data: prepare.rows}
    with:
      steps: 14
      save_every: 4
      batch_size: 2
      seq_len: 16
      log_every: 1
      config:
        model_type: llama
        hidden_size: 8
        intermediate_size: 8
        num_hidden_layers: 1
        num_attention_heads: 1
        max_position_embeddings: 16
        tie_word_embeddings: true
  train:
    command: python trainer.py --steps 60 --halfway 40 --faults --layout hf
    nodes: 2
    spares: 1
    checkpoints: {keep: 4}
    outputs: {result: metrics}
  score:
    command: python trainer.py
    inputs: {model: {from: "train@every:30", type: hf-checkpoint}}
    outputs: {result: metrics}
  tune:
    command: [python, trainer.py, --steps, 10, --halfway, 5]
    inputs: {model: {from: train@50, type: hf-checkpoint}}
    outputs: {result: metrics}
    drill: [1000]
    signatures: [{pattern: lost its mount, scope: storage}]
