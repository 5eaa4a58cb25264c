"""The logic of the per-key layout. Its Beam steps are in beam/runtime/layouts/per_key.py."""
