"""kvflow inside serving engines."""
