"""The reports of `longseq inspect`: datasets, attention maps and training curves."""
