"""Shipped experiment files: `--config=NAME` loads NAME.py from here."""
