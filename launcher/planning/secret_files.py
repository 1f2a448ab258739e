"""Recognise the files that usually hold credentials."""

import re
from pathlib import Path

SECRET_PATHS = (
    *(".env", ".env.*", "*.env", ".envrc", ".netrc", ".git-credentials", ".pypirc", ".pgpass", ".vault-token"),
    *(".aws", ".azure", ".kube", ".config/gcloud", ".config/gh", ".docker/config.json", ".s3cfg", ".boto"),
    *("huggingface/token", "huggingface/stored_tokens", ".huggingface/token", "kaggle.json"),
    *(".ssh", ".gnupg", "id_rsa", "id_dsa", "id_ecdsa", "id_ed25519", "*.ppk", "*.p12", "*.pfx"),
)
"""Each is matched against the end of a path, in lower case."""
TEMPLATE_WORDS = {"example", "sample", "template", "dist"}
"""A file such as `.env.example` shows which variables there are, and has no values."""
SECRET_CONTENT = re.compile(
    rb"-----BEGIN [A-Z ]*PRIVATE KEY(?: BLOCK)?-----[\s\S]{1,200}?[A-Za-z0-9+/]{60}"
    rb"|(?i:aws_secret_access_key)[\"']?\s*[=:]\s*[\"']?(?![A-Za-z0-9+/]*EXAMPLE)[A-Za-z0-9+/]{40}"
    rb"|Access key ID,Secret access key"
    rb"|client-key-data: *[A-Za-z0-9+/]{60}"
    rb"|:_authToken=[^$\s]"
)
LARGEST_SECRET_BYTES = 32 * 1024
_SECRET_PATH = re.compile(
    "/(?:{})$".format("|".join(re.escape(pattern).replace(r"\*", "[^/]*") for pattern in SECRET_PATHS))
)


def has_secret_name(path: Path) -> bool:
    return bool(_SECRET_PATH.search(str(path).lower())) and not TEMPLATE_WORDS & set(path.name.lower().split("."))


def has_secret_content(path: Path) -> bool:
    """Whether this small file has a private key, an AWS key or a registry's token in it."""
    return path.stat().st_size <= LARGEST_SECRET_BYTES and bool(SECRET_CONTENT.search(path.read_bytes()))
