"""The three ways to hold keys: a file for each one's steps."""
