"""Training: the loop, step, optimizer, checkpoints and metrics."""
