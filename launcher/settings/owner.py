"""The owner of a run."""

import getpass
import os

IDENTITY_SEPARATOR = "@aws:"
"""In `--owner`, it stands between a name and the identity that tells two people of that name apart."""


def user_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return f"uid{os.getuid()}"
