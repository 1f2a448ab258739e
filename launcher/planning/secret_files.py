"""Recognise the files that usually hold credentials."""

import re
from pathlib import Path

SECRET_PATHS = """
    .env .env.* *.env .envrc .netrc .git-credentials .pypirc .pgpass .vault-token
    .aws .azure .kube .config/gcloud .config/gh .docker/config.json .s3cfg .boto
    huggingface/token huggingface/stored_tokens .huggingface/token kaggle.json
    .ssh .gnupg id_rsa id_dsa id_ecdsa id_ed25519 *.ppk *.p12 *.pfx
""".split()  # noqa: SIM905
"""Each is matched against the end of a path, in lower case."""
TEMPLATE_WORDS = {"example", "sample", "template", "dist"}
"""A file such as `.env.example` shows which variables there are, and has no values."""
SECRET_CONTENTS = (
    re.compile(rb"-----begin [a-z ]*private key(?: block)?-----[\s\S]{1,200}?[a-z0-9+/]{60}"),
    re.compile(rb"aws_secret_access_key[\"']?\s*[=:]\s*[\"']?(?![a-z0-9+/]*example)[a-z0-9+/]{40}"),
    re.compile(rb"access key id,secret access key\s+akia"),
    re.compile(rb"client-key-data: *[a-z0-9+/]{60}"),
    re.compile(rb":_authtoken=[\w-]{20}"),
)
"""These are in lower case too. Each starts with fixed text, which is many times faster to find than a choice."""
LARGEST_SECRET_BYTES = 32 * 1024
_SECRET_PATH = re.compile(
    "/(?:{})$".format("|".join(re.escape(pattern).replace(r"\*", "[^/]*") for pattern in SECRET_PATHS))
)


def has_secret_name(path: Path) -> bool:
    return bool(_SECRET_PATH.search(str(path).lower())) and not TEMPLATE_WORDS & set(path.name.lower().split("."))


def has_secret_content(path: Path) -> bool:
    """Whether this small file has a private key, an AWS key or a registry's token in it."""
    if path.stat().st_size > LARGEST_SECRET_BYTES:
        return False
    content = path.read_bytes().lower()
    return any(pattern.search(content) for pattern in SECRET_CONTENTS)
