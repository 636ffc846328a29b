"""Reads ml_collections configs and resolves them into frozen, validated dataclasses."""

from longseq.config.template import task_config

__all__ = ["task_config"]
