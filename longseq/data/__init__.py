"""From files to batches: readers, tokenizers, the token cache and packing."""
