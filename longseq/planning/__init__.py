"""Estimates and compiles a run for devices that are not attached."""
