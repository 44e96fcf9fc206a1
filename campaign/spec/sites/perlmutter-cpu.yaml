# NERSC Perlmutter's CPU nodes, for a campaign or one of its stages. From NERSC's documentation; never run there.
scheduler: slurm
launcher: srun
needs_account: true
scrontab: [-q cron, -C cron]  # on a login node; the QOS is from users' own tables
directives: [-C cpu]
queues:  # taken to be as for the GPU nodes, and as unconfirmed
  regular: {qos: true, max_walltime: 48h}
  debug: {qos: true, max_jobs: 5, chaining: false, automatic: false}
  preempt: {qos: true, min_walltime: 2h, max_walltime: 48h, automatic: false}
  premium: {qos: true, max_walltime: 48h, automatic: false}

cpu_bind: none  # ranks share the node's 128 cores, however many a stage starts
modules: [python]
env:
  GLOO_SOCKET_IFNAME: hsn0
node_local: /tmp

node_mtbf: 3y  # an assumption, not a measurement; observed failures soon outweigh it
defaults:
  watchdog: {node: 60s}  # a busy network or file system should not cost a node a week
  exclude_for: 7d  # the site repairs its nodes, and a campaign lasts longer than that
