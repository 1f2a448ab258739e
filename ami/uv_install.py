"""Install packages into the environment of this Python with uv, from wherever its pip would take them.

The arguments are those of `pip install`. uv reads none of pip's configuration, so that is translated. If it cannot be,
or if uv cannot be had or fails, this exits with an error, and the caller goes on with pip.
"""

import ast
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from urllib.parse import urlsplit

UV = "uv==0.14.0"
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
VARIABLES = {
    "index-url": ["UV_DEFAULT_INDEX"],
    "extra-index-url": ["UV_INDEX"],
    "trusted-host": ["UV_INSECURE_HOST"],
    "constraint": ["UV_CONSTRAINT"],
    "client-cert": ["SSL_CLIENT_CERT"],
    "proxy": ["HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"],
    "retries": ["UV_HTTP_RETRIES"],
}
"""Settings of pip, with the variables in which uv takes the same value. A command line would show its passwords."""
TRANSLATED = {*VARIABLES, "find-links", "no-index", "cert", "timeout", "default-timeout"}
WITHOUT_EFFECT = {
    *("break-system-packages", "cache-dir", "config-file", "disable-pip-version-check", "no-cache-dir"),
    *("no-color", "no-input", "no-warn-script-location", "progress-bar", "quiet", "require-virtualenv"),
    *("root-user-action", "verbose"),
}
"""These change neither what is installed nor where it comes from."""


def pip_settings() -> dict[str, str]:
    """Return what `pip install` would read from its files and variables."""
    lines = subprocess.check_output([*PIP, "config", "list"], text=True).splitlines()
    listed = [line.split("=", 1) for line in lines]
    return {
        name.removeprefix(section): ast.literal_eval(value)
        for section in ("global.", "install.", ":env:.")  # Each overrides those before it.
        for name, value in listed
        if name.startswith(section) and value != "''"
    }


def reason_for_pip(settings: dict[str, str]) -> str | None:
    """Return why uv might not do what pip does with these settings."""
    if unknown := sorted(settings.keys() - TRANSLATED - WITHOUT_EFFECT):
        return f"pip is configured with {', '.join(unknown)}"
    trusted = {"localhost", "127.0.0.1", *settings.get("trusted-host", "").split()}
    sources = " ".join(settings.get(name, "") for name in ("index-url", "extra-index-url", "find-links"))
    for url in map(urlsplit, sources.split()):
        if url.scheme == "http" and trusted.isdisjoint([url.hostname, f"{url.hostname}:{url.port}"]):
            return f"pip does not trust {url.hostname}"
    return None


def uv_environment(settings: dict[str, str]) -> dict[str, str]:
    environment = {name: value for name, value in os.environ.items() if not name.startswith("UV_")}
    for name in settings.keys() & VARIABLES.keys():
        environment.update(dict.fromkeys(VARIABLES[name], " ".join(settings[name].split())))
    if links := settings.get("find-links"):
        environment["UV_FIND_LINKS"] = ",".join(map(os.path.expanduser, links.split()))
    if bundle := settings.get("cert") or os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE"):
        environment["SSL_CERT_FILE"] = str(Path(bundle).expanduser())
    if seconds := settings.get("timeout") or settings.get("default-timeout"):
        environment["UV_HTTP_TIMEOUT"] = str(max(1, round(float(seconds))))
    return environment


def install(arguments: list[str], scratch: str) -> str | None:
    """Return why the packages were not installed, if they were not."""
    settings = pip_settings()
    if reason := reason_for_pip(settings):
        return reason
    only_uv = ["--quiet", "--no-cache-dir", "--no-compile", "--only-binary=:all:", f"--target={scratch}", UV]
    if subprocess.call([*PIP, "install", *only_uv], stderr=subprocess.DEVNULL):
        return f"pip could not get {UV}"
    # As pip does, it takes the best version of any index.
    options = ["--no-config", "--no-progress", "--system-certs", "--index-strategy=unsafe-best-match"]
    if settings.get("no-index", "").lower() in ("1", "on", "t", "true", "y", "yes"):
        options.append("--no-index")
    uv = [f"{scratch}/bin/uv", "pip", "install", f"--python={sys.executable}", f"--cache-dir={scratch}/cache"]
    return "uv has failed" if subprocess.call([*uv, *options, *arguments], env=uv_environment(settings)) else None


def main() -> None:
    # On the environment's own disk, where uv links the files from its cache instead of copying them.
    with tempfile.TemporaryDirectory(dir=sys.prefix) as scratch:
        if reason := install(sys.argv[1:], scratch):
            sys.exit(f"Installing with pip, which is slower than uv: {reason}.")


if __name__ == "__main__":
    main()
