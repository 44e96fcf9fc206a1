"""Reads a trainer's output: how far training got (`progress.py`), and why it ended (`reader.py`).

A failure is found in four steps:

1. `lines.py` cuts the stream into lines, and picks the few that may match a signature of `table.py`.
2. `collector.py` reads each in its context and makes it a finding. `labels.py` says who printed it,
   `streams.py` whether it ended its process, and `quotes.py` and `samples.py` whether it is only quoted.
3. `findings.py` keeps the findings until later training steps show that they did no harm.
4. `causes.py` picks the cause, and `host_faults.py` and `blame.py` the host at fault, if there is one.
"""
