"""CaiT in JAX."""
