# Sends each kind of notification, and notes the variables that each kind of command gets.
site: {name: local, node_local: /tmp}
notify: {command: 'cat >> "$CAMPAIGN_DIR/notifications.txt"; env > "$CAMPAIGN_DIR/notify.env"'}
stages:
  train:
    command: python trainer.py --steps 35 --faults
    nodes: 2
    spares: 2
    probe: env > "$CAMPAIGN_DIR/probe.env"; test "$CAMPAIGN_HOST" != node1
    guard: {check: 'env > "$CAMPAIGN_DIR/check.env"'}
    outputs: {result: metrics}
  ranks:
    command: env > "$CAMPAIGN_DIR/ranks.env"; echo > "$CAMPAIGN_OUTPUT_MY_FILE"
    inputs: {my-data: ./trainer.py}
    outputs: {my-file: file}
  nodes:
    command: env > "$CAMPAIGN_DIR/nodes.env"
    launch: nodes
  broken:
    command: python -c 'raise ValueError'
    limits: {repeats: 1}
