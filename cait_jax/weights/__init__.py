"""Weights on disk: our format, timm's, and changes of resolution or head."""
