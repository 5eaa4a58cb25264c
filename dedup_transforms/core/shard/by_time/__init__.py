"""The logic of the layout by time. Its Beam steps are in beam/runtime/layouts/by_time.py."""
