"""The rules: keys, times and seen-sets. No Beam and no I/O; clocks are passed in."""
