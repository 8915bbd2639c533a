"""The failures that a user can act on. Anything else that is raised is a bug."""


class DetoxError(Exception):
    """A failure whose message is complete without a traceback."""

    exit_code = 1


class InputError(DetoxError):
    """A user's mistake. The message names the file, row or key, and the fix."""

    exit_code = 2


class NoTextError(InputError):
    """No column has a name by which the text is known."""


class JudgeError(DetoxError):
    """A judge could not score. No figure is ever computed around the gap."""


class EndpointError(DetoxError):
    """A server kept failing. What it has answered is kept."""


class TrainingError(DetoxError):
    """Training cannot go on. The last good checkpoint stays."""


class NotFiniteError(TrainingError):
    """A loss or a logit has overflowed."""


def first_line_of(error: BaseException) -> str:
    """Return the first line of a library's error, for quoting in one of ours."""
    lines = str(error).strip().splitlines()
    if not lines:
        return type(error).__name__
    return lines[0][:300].rstrip(".")
