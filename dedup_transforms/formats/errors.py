"""The error that stops a run on files."""


class FileError(Exception):
    """An input, an output or the saved state can't be used. The message names the cause."""
