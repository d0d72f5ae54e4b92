"""The one error type for users' mistakes."""


class SpecdecError(Exception):
    """Something a user gave cannot be used. The message gives the cause and, where there is one, a remedy."""
