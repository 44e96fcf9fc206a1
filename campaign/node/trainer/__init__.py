"""The trainer's side of the trainer protocol, which `protocol.py` defines.

The hook loads this folder by its path into trainers that do not have `campaign` installed, so it imports
only the standard library and itself, and runs on Python 3.9.
"""
