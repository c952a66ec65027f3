"""Training: from a config to a plan, a state, a step and a loop that cannot lose them."""
