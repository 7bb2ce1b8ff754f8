"""The exception for errors that are reported to the user without a traceback."""


class RwmnError(Exception):
    """Invalid input or state. The message names the file or value, the cause and the remedy."""


def describe_error(error: BaseException) -> str:
    """Return a user-facing message for any exception."""
    if isinstance(error, RwmnError):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return f"{type(error).__name__}: {error}"
