"""The form in which texts are compared to find duplicates."""


def normalized(text: str) -> str:
    """Return the text in lower case and with single spaces. Stored hashes and the splits are made from this form."""
    return " ".join(text.casefold().split())
