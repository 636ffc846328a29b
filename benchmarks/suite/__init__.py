"""End-to-end benchmarks of every feature, against a baseline or the roofline time."""
