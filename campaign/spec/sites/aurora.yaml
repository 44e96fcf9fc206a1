# ALCF Aurora. From the ALCF user guides of August 2026; never run there.
scheduler: pbs
launcher: pals
needs_account: true
filesystems: [home, flare]
directives: [-l place=scatter]
queues:
  prod:
    min_nodes: 256
    min_walltime: 5m
    tiers:
      - {max_nodes: 1024, max_walltime: 12h}
      - {max_nodes: 1999, max_walltime: 18h}
      - {max_nodes: 10624, max_walltime: 24h}
  capacity: {max_nodes: 16, min_walltime: 5m, max_walltime: 168h, max_jobs: 5}
  debug-scaling: {min_nodes: 2, max_nodes: 256, min_walltime: 5m, max_walltime: 1h, max_jobs: 1}
  debug: {max_nodes: 2, min_walltime: 5m, max_walltime: 1h, max_jobs: 1}

ranks_per_node: 12  # 6 GPUs of 2 tiles
devices_per_node: 12
cpu_bind: list:4-7:8-11:12-15:16-19:20-23:24-27:56-59:60-63:64-67:68-71:72-75:76-79
modules: [frameworks]
env:  # how oneCCL starts depends on the stage: see oneccl.py
  ZE_FLAT_DEVICE_HIERARCHY: FLAT
  CCL_OP_SYNC: 1
  CCL_KVS_CONNECTION_TIMEOUT: 600
  FI_MR_CACHE_MONITOR: userfaultfd
  GLOO_SOCKET_IFNAME: hsn0
  TMPDIR: /tmp  # the one that PALS sets is too long for a Unix socket
  http_proxy: http://proxy.alcf.anl.gov:3128
  https_proxy: http://proxy.alcf.anl.gov:3128
  no_proxy: localhost,127.0.0.1,.alcf.anl.gov
node_local: /tmp

node_mtbf: 3y  # an assumption, not a measurement; observed failures soon outweigh it
defaults:
  watchdog: {node: 60s}  # PALS itself allows a node 120 s
  exclude_for: 7d  # under PBS each excluded host adds a node to every request
