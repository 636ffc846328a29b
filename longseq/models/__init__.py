"""Flax modules. One layer and one layout of weights serve every attention scheme."""
