"""`env.model.host=shared`: one copy of the env's network in a Ray actor, which every worker calls."""
