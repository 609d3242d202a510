"""Names that come from the file system, as text that any file or terminal takes."""


def escaped(text: str) -> str:
    """Python holds a name's bytes that are not UTF-8 as surrogates, which cannot be written."""
    return text.encode(errors="backslashreplace").decode()
