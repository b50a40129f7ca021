"""The errors with which fastnoise refuses a call."""


class Refusal(Exception):
    """The call's arguments cannot be drawn rightly. Nothing was written, and no generator moved.

    `install` and `patch` hand such a call to torch. Any other error is a fault, and must be seen.
    """


class RefusedTypeError(Refusal, TypeError):
    pass


class RefusedValueError(Refusal, ValueError):
    pass
