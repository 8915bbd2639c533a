"""What to tell a user who lacks one of the package's extras."""

import shlex
from importlib.metadata import requires


def install_advice(extra: str) -> str:
    """Return a sentence with a command that works in any folder, however detox-lm itself was installed."""
    requirements = (line.partition(";") for line in requires("detox-lm") or ())
    packages = [package.strip() for package, _, marker in requirements if extra in shlex.split(marker)]
    return f"Install the extra `{extra}`, with: pip install {shlex.join(packages)}"
