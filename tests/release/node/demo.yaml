# Makes a supervisor send each kind of request: it hangs once, and is then asked to leave.
site: {name: local, devices_per_node: 1}
stages:
  train:
    command: [python, rank.py]
    probe: test -n "$CAMPAIGN_HOST"
    signal: SIGUSR1
    watchdog: {step: 3s}
    drill: [{step: 1, fault: hang, node: 0}]
profiles:
  warm: {site: {name: slurm, devices_per_node: 1}, defaults: {restart: warm, mpi: false, walltime: 20m}}
  cold: {defaults: {restart: cold}}
