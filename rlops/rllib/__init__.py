"""Everything that imports ray.rllib."""

import gc
from importlib import import_module


def import_quickly(module: str) -> None:
    """Garbage collections that find nothing take a quarter of a large import."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        import_module(module)
    finally:
        gc.freeze()
        if was_enabled:
            gc.enable()


import_quickly("ray.rllib")
