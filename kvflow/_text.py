"""Text as it arrives from a shell or a configuration file."""


def unquoted(text: str) -> str:
    """Without the spaces and the pair of quotes around it, which `docker --env-file` and others pass on."""
    text = text.strip()
    return text[1:-1].strip() if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text
