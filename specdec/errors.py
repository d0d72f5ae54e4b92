"""The error type for users' mistakes."""


class SpecdecError(Exception):
    """Something a user gave cannot be used. The message gives the cause and, where there is one, a remedy."""


class InputError(SpecdecError):
    """A mistake of a kind that OpenAI's API has a `code` for, which the server passes on."""

    def __init__(self, message: str, code: str = "invalid_value") -> None:
        super().__init__(message)
        self.code = code
