"""The `dedup-transforms` command."""
