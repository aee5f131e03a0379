"""Text from elsewhere, made safe for a log or an error."""


def printable(text: str, limit: int) -> str:
    """One line with no control characters, so that a server cannot forge log lines."""
    line = " ".join("".join(c if c.isprintable() else " " for c in text[: limit * 8]).split())
    return line if len(line) <= limit else line[:limit] + "..."
