# ALCF Polaris. From the ALCF user guides of August 2026; never run there.
scheduler: pbs
launcher: pals
needs_account: true
select: system=polaris
filesystems: [home, eagle]
directives: [-l place=scatter]
queues:
  prod:
    min_nodes: 10
    min_walltime: 5m
    tiers:
      - {max_nodes: 24, max_walltime: 3h}
      - {max_nodes: 99, max_walltime: 6h}
      - {max_nodes: 496, max_walltime: 24h}
  debug: {max_nodes: 2, min_walltime: 5m, max_walltime: 1h, max_jobs: 2}
  capacity: {max_nodes: 4, min_walltime: 5m, max_walltime: 168h, max_jobs: 2}
  preemptable: {max_nodes: 10, min_walltime: 5m, max_walltime: 72h, max_jobs: 20}
  debug-scaling: {max_nodes: 10, min_walltime: 5m, max_walltime: 1h, max_jobs: 1}
  demand: {max_nodes: 56, min_walltime: 5m, max_walltime: 1h, automatic: false}  # by request

ranks_per_node: 4
devices_per_node: 4
cpu_bind: list:24-31,56-63:16-23,48-55:8-15,40-47:0-7,32-39  # the cores nearest to GPUs 0 to 3
launcher_args: [--depth, 16]
module_paths: [/soft/modulefiles]
modules: [conda]
setup: [conda activate base]
env:
  NCCL_SOCKET_IFNAME: hsn
  GLOO_SOCKET_IFNAME: hsn0
  TMPDIR: /tmp  # the one that PALS sets is too long for a Unix socket
  http_proxy: http://proxy.alcf.anl.gov:3128
  https_proxy: http://proxy.alcf.anl.gov:3128
  no_proxy: localhost,127.0.0.1,.alcf.anl.gov
node_local: /local/scratch

node_mtbf: 3y  # an assumption, not a measurement; observed failures soon outweigh it
defaults:
  watchdog: {node: 60s}  # PALS itself allows a node 120 s
  exclude_for: 7d  # under PBS each excluded host adds a node to every request
