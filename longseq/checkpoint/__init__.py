"""Saved models, warm starts, and Transformers checkpoints."""
