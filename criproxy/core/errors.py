"""The error that is a person's to fix."""


class UserError(Exception):
    """Bad input or set-up. The message names the cause and the cure, and is shown without a traceback."""
