# Megatron-LM's pretrain_gpt.py as it is, with its own flags for leaving and for skipping batches.
# Set MEGATRON to your checkout, and add your site. It needs GPUs, and has never run on any.
name: megatron
stages:
  pretrain:
    command: >-
      python "$MEGATRON/pretrain_gpt.py"
      --save "$CAMPAIGN_CHECKPOINTS" --load "$CAMPAIGN_CHECKPOINTS" --save-interval 100
      ${CAMPAIGN_RESUME:+--exit-on-missing-checkpoint}
      --exit-signal-handler
      ${CAMPAIGN_SKIP_STEPS:+--iterations-to-skip $CAMPAIGN_SKIP_STEPS}
      --train-iters 1000 --log-interval 1 --eval-interval 1000 --eval-iters 10
      --num-layers 12 --hidden-size 768 --num-attention-heads 12 --bf16
      --seq-length 1024 --max-position-embeddings 1024 --micro-batch-size 4 --global-batch-size 64
      --lr 3e-4 --mock-data --tokenizer-type NullTokenizer --vocab-size 50256
    env: {MEGATRON: /opt/Megatron-LM, CUDA_DEVICE_MAX_CONNECTIONS: "1"}
    ranks_per_node: 4
    walltime: 1h
    signal: SIGTERM            # what --exit-signal-handler waits for: it saves, and exits with 0
    grace: 5m                  # one iteration and one save must fit
    checkpoints: {layout: megatron, keep: 3}
