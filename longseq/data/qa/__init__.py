"""Readers that convert every supported question-answering format to `Question`."""
