"""Combiner (Ren et al., 2021): full attention at sparse cost.

A query attends to a few keys directly, and the rest of its support through one summary per region,
all under one softmax. Each plan's module defines its direct keys and its regions.

Plans work on G (example, head) pairs at a time, as [G, L, D] arrays whose padding holds zeros.
"""

from longseq.attention.combiner.scheme import PLANS, Combiner

__all__ = ["PLANS", "Combiner"]
