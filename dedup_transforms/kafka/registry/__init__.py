"""Values in the framing of a schema registry. Only parser.py can be imported without the extra `registry`."""
