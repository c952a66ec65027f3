"""The network. Flax is used here and nowhere else."""
