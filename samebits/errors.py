"""The errors that users can act on."""


class SamebitsError(Exception):
    """A problem with what the user gave. Its message says what to do, so it is shown without a traceback."""


class StartupError(SamebitsError):
    """A model cannot be served as it was configured."""


class RequestError(SamebitsError, ValueError):
    """One request is invalid. `param` names the field at fault."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param
