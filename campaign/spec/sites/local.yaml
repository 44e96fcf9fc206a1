# This machine, with virtual nodes.
scheduler: local
