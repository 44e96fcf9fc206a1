# OLCF Frontier. From the OLCF user documentation of July 2026; never run there.
scheduler: slurm
launcher: srun
needs_account: true
directives: [-C nvme]
queues:
  batch:
    max_jobs: 100
    tiers:
      - {max_nodes: 91, max_walltime: 2h}
      - {max_nodes: 183, max_walltime: 6h}
      - {max_nodes: 9472, max_walltime: 12h}
  extended: {max_nodes: 64, max_walltime: 24h}
  debug: {qos: true, max_nodes: 9472, max_walltime: 2h, max_jobs: 1, chaining: false, automatic: false}

ranks_per_node: 8
devices_per_node: 8
# Every rank sees all eight devices, so that LOCAL_RANK picks one as it does under torchrun.
launcher_args: [--cpus-per-task=7, --gpus-per-node=8]
modules: [PrgEnv-gnu, rocm, craype-accel-amd-gfx90a]
env:
  NCCL_SOCKET_IFNAME: hsn0,hsn1,hsn2,hsn3
  http_proxy: http://proxy.ccs.ornl.gov:3128/
  https_proxy: http://proxy.ccs.ornl.gov:3128/
  no_proxy: localhost,127.0.0.1,.olcf.ornl.gov
node_local: /mnt/bb/$USER

node_mtbf: 3y  # an assumption, not a measurement; observed failures soon outweigh it
defaults:
  exclude_for: 7d  # the site repairs its nodes, and a campaign lasts longer than that
