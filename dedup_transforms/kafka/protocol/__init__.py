"""Exactly once: lanes, their changelog, and what reads and writes for them."""
