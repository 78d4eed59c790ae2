"""The env contract, and an adapter to it for each kind of user env."""
