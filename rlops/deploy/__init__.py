"""Turns a saved run into files that need no rlops."""

from rlops.evaluation import export_run

__all__ = ["export_run"]
