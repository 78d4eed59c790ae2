"""Everything that imports ray.rllib."""
