# OLCF Frontier. From the OLCF user documentation of July 2026; never run there.
scheduler: slurm
launcher: srun
needs_account: true
directives: [-C nvme, --network=disable_rdzv_get]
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
# The cores nearest to GPUs 0 to 7, without the first of each eight, which the system keeps.
cpu_bind: mask_cpu:0xfe000000000000,0xfe00000000000000,0xfe0000,0xfe000000,0xfe,0xfe00,0xfe00000000,0xfe0000000000
# Every rank sees all eight devices, so that LOCAL_RANK picks one as it does under torchrun.
launcher_args: [--cpus-per-task=7, --gpus-per-node=8]
modules: [PrgEnv-gnu, rocm, rccl-net-plugin, craype-accel-amd-gfx90a]
env:
  NCCL_SOCKET_IFNAME: hsn0,hsn1,hsn2,hsn3
  GLOO_SOCKET_IFNAME: hsn0
  FI_CXI_RDZV_PROTO: alt_read  # goes with the --network directive
  MIOPEN_USER_DB_PATH: /tmp/miopen-cache  # on a shared disk MIOpen fails with I/O errors
  MIOPEN_CUSTOM_CACHE_DIR: /tmp/miopen-cache
  http_proxy: http://proxy.ccs.ornl.gov:3128/
  https_proxy: http://proxy.ccs.ornl.gov:3128/
  no_proxy: localhost,127.0.0.1,.olcf.ornl.gov
node_local: /mnt/bb/$USER

node_mtbf: 3y  # an assumption, not a measurement; observed failures soon outweigh it
defaults:
  watchdog: {node: 60s}  # a busy network or file system should not cost a node a week
  exclude_for: 7d  # the site repairs its nodes, and a campaign lasts longer than that
