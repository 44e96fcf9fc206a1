# ALCF Sunspot, Aurora's test system. From ezpz's public notes; never run there.
extends: aurora
filesystems: [tegu, home]
queues:
  workq: {}  # its limits are not published
  prod: null
  capacity: null
  debug-scaling: null
  debug: null
