"""A run on files: reading in order, judging, writing, and carrying on after a crash."""
