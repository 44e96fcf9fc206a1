"""Scheduler clients, the Parsl providers over them, and rank launchers."""
