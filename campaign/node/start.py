"""Starts the agent or a rank shim: `python -I -S start.py ROLE ARGS`, with nothing installed."""

import importlib
import os
import sys

if __name__ == "__main__":
    sys.path.append(os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__)))))
    sys.exit(importlib.import_module(f"campaign.node.{sys.argv[1]}").main(*sys.argv[2:]))
