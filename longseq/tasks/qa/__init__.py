"""Extractive question answering over whole documents."""
