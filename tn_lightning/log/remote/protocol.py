"""What RemoteLog and the log server agree on: names, sizes and the token."""

import os
import re
from pathlib import Path

DEFAULT_PORT = 8642
MAX_REQUEST_BYTES = 1 << 20
TOKEN_VARIABLE = "TN_LIGHTNING_LOG_TOKEN"

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._=+-]{0,127}")


def check_name(name: object) -> str:
    """Return a log's name, or raise ValueError if it is not safe as the name of a file."""
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise ValueError(
            f"{name!r:.140} is not a log's name; use up to 128 ASCII letters, digits and . _ = + -, "
            "with a letter or digit first."
        )
    return name


def find_token(token: str | None, file: Path | None) -> str | None:
    """Return the token from the first source that is there: the argument, the file, the environment."""
    if token is not None:
        source = "the token given"
    elif file is not None:
        source, token = f"the token in {file}", file.read_text("utf-8-sig", "replace")
    elif token := os.environ.get(TOKEN_VARIABLE):
        source = f"the token in {TOKEN_VARIABLE}"
    else:
        return None
    if not re.fullmatch(r"[!-~]{1,512}", token.strip()):
        raise ValueError(
            f"{source} must be one word of up to 512 printable ASCII characters, saved as UTF-8; "
            "make one with: python -c 'import secrets; print(secrets.token_urlsafe())'"
        )
    return token.strip()
