"""Evaluation metrics. This package imports neither the models nor JAX."""
