"""The keys that the ssh program would offer to a machine of the user's."""

import copy
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import paramiko

from launcher.errors import LauncherError, NodeError, PassphraseNeeded, SettingsError
from launcher.remote import keys
from launcher.remote.ssh_config import Endpoint
from launcher.settings.groups import AccessSettings

DEFAULT_KEYS = ("id_ed25519", "id_ecdsa", "id_rsa")


class Keyring:
    def __init__(self, access: AccessSettings) -> None:
        self._own = [Path(access.ssh_key_path).expanduser()] if access.ssh_key_path else []
        self._passphrase = access.ssh_key_passphrase
        self._lock = threading.Lock()
        self._files: dict[Path, paramiko.PKey | SettingsError | None] = {}
        """None for a key that needs a passphrase."""

    @contextmanager
    def login(self, endpoint: Endpoint, first: paramiko.PKey | None = None) -> Iterator[dict[str, Any]]:
        """Arguments for paramiko's `connect`."""
        with ExitStack() as stack:
            held: tuple[paramiko.PKey, ...] = ()
            with suppress(paramiko.SSHException):
                held = stack.enter_context(closing(paramiko.Agent())).get_keys()
            yield {"auth_strategy": _EachInTurn(endpoint.user, self._offers(endpoint, first, held))}

    def rejection(self, endpoint: Endpoint, whose: str) -> LauncherError:
        """What to tell the user when no key was accepted."""
        named, defaults = self._paths(endpoint)
        found = {path: self._load(path) for path in (*named, *defaults)}
        in_agent = keys.agent_keys()
        for path, key in found.items():
            if key is None and _public_half(path) not in in_agent:
                return PassphraseNeeded(
                    f"The key {path} is encrypted.\n"
                    "Add it to your agent with ssh-add, or set LAUNCHER_SSH_KEY_PASSPHRASE."
                )
        tried = [str(path) for path, key in found.items() if isinstance(key, paramiko.PKey)]
        tried += [f"{len(in_agent)} in the agent"] * bool(in_agent)
        unusable = [str(key) for key in found.values() if isinstance(key, SettingsError)]
        if self._passphrase and unusable and not tried:  # A typing mistake says nothing about the machine.
            return PassphraseNeeded("\n".join(unusable))
        lines = [
            f"{whose} rejects every key for the user {endpoint.user} ({', '.join(tried) or 'there is none to try'}).",
            *unusable,
            "Name the user as USER@HOST, and the key with --ssh_key_path, IdentityFile in ~/.ssh/config or ssh-add. "
            f"This has to work without a password: {endpoint.ssh_command}",
        ]
        return NodeError("\n".join(lines))

    def _offers(
        self, endpoint: Endpoint, first: paramiko.PKey | None, held: tuple[paramiko.PKey, ...]
    ) -> Iterator[paramiko.PKey]:
        """The likeliest first, because sshd hangs up after a few wrong keys."""
        named, defaults = self._paths(endpoint)
        publics = {_public_half(path) for path in (*named, *defaults)}
        yield from filter(None, [first])
        yield from self._from_files(named)
        yield from sorted(held, key=lambda key: key.get_base64() not in publics)
        yield from self._from_files(defaults)

    def _paths(self, endpoint: Endpoint) -> tuple[list[Path], list[Path]]:
        """The key files that were named, and the default ones."""
        configured = [path for path in endpoint.key_files if path.is_file()]
        defaults = [] if configured else [Path.home() / ".ssh" / name for name in DEFAULT_KEYS]
        return [*self._own, *configured], [path for path in defaults if path.is_file()]

    def _from_files(self, paths: list[Path]) -> Iterator[paramiko.PKey]:
        for path in paths:
            if isinstance(key := self._load(path), paramiko.PKey):
                yield key
                with suppress(OSError, ValueError):
                    certified = copy.copy(key)
                    certified.load_certificate(Path(f"{path}-cert.pub").read_text())
                    yield certified

    def _load(self, path: Path) -> paramiko.PKey | SettingsError | None:
        with self._lock:  # Decrypting is slow by design, so it is done once.
            if path not in self._files:
                try:
                    self._files[path] = keys.load_private_key(path, self._passphrase)
                except SettingsError as error:
                    self._files[path] = error
            return self._files[path]


class _EachInTurn(NamedTuple):
    """An authentication strategy. paramiko's own takes the first of two factors for a login."""

    user: str
    offers: Iterator[paramiko.PKey]

    def authenticate(self, transport: paramiko.Transport) -> None:
        tried = set()
        for key in self.offers:
            if (blob := key.public_blob.key_blob if key.public_blob else key.asbytes()) not in tried:
                tried.add(blob)
                with suppress(paramiko.SSHException, EOFError):
                    transport.auth_publickey(self.user, key)
            if transport.is_authenticated():
                return
            if len(tried) == 1 and not transport.is_active():  # Too early to be for wrong keys.
                raise EOFError("the connection broke")
        raise paramiko.AuthenticationException("no key is accepted")


def _public_half(path: Path) -> str | None:
    """IdentityFile may name just that, to pick a key of the agent's."""
    with suppress(OSError, IndexError, ValueError):
        return Path(f"{str(path).removesuffix('.pub')}.pub").read_text().split()[1]
    return None
