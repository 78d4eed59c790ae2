"""An adapter to the env contract for each kind of user env."""
