"""What the commands say when they can't go on."""


class UsageError(Exception):
    """Ends the command with exit status 2 and one line that names the cause."""

    def __str__(self) -> str:
        return printable(super().__str__())


def printable(text: str) -> str:
    """Spells out control characters, so that users' text can't drive the terminal or break the line."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
