"""Moved to host.py in rlops/processes."""

from rlops.processes.host import Host, find_raylet, keeping_handler

__all__ = ["Host", "find_raylet", "keeping_handler"]
