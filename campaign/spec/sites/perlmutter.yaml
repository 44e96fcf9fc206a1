# NERSC Perlmutter's GPU nodes. From NERSC's documentation; never run there.
scheduler: slurm
launcher: srun
needs_account: true
scrontab: [-q cron, -C cron]  # on a login node; the QOS is from users' own tables
directives: [-C gpu, --gpus-per-node=4]
queues:  # NERSC's table of limits could not be read: 48h and 5 jobs are unconfirmed
  regular: {qos: true, max_walltime: 48h}
  debug: {qos: true, max_jobs: 5, chaining: false, automatic: false}
  preempt: {qos: true, min_walltime: 2h, max_walltime: 48h, automatic: false}
  premium: {qos: true, max_walltime: 48h, automatic: false}

ranks_per_node: 4
devices_per_node: 4
cpu_bind: cores
launcher_args: [--cpus-per-task=32]
modules: [pytorch]
env:
  NCCL_SOCKET_IFNAME: hsn
  GLOO_SOCKET_IFNAME: hsn0
node_local: /tmp

node_mtbf: 3y  # an assumption, not a measurement; observed failures soon outweigh it
defaults:
  watchdog: {node: 60s}  # a busy network or file system should not cost a node a week
  exclude_for: 7d  # the site repairs its nodes, and a campaign lasts longer than that
