"""Ray actors that serve the envs."""
