"""Make file names safe to print and to store."""


def escaped(text: str) -> str:
    """Escape the surrogates by which Python holds a file name's bytes that are not UTF-8."""
    return text.encode(errors="backslashreplace").decode()
