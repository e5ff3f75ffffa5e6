"""Making text safe to show."""


def printable(text: str) -> str:
    """Names come from models and files, and must not steer the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
