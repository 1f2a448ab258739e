"""The user's SSH key, and the host keys of nodes."""

import hashlib
import io
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import paramiko
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

from launcher.errors import PassphraseNeeded, SettingsError
from launcher.settings.groups import AccessSettings
from launcher.state.home import launcher_home, read_document, write_document, write_once

PAIR_PREFIX = "launcher-"
_KEY_CLASSES: dict[Any, type[paramiko.PKey]] = {
    rsa.RSAPrivateKey: paramiko.RSAKey,
    ed25519.Ed25519PrivateKey: paramiko.Ed25519Key,
    ec.EllipticCurvePrivateKey: paramiko.ECDSAKey,
}


@dataclass(frozen=True)
class Identity:
    """How to log in: a key from a file, else the agent's key with `public` (base64), else any of its keys."""

    description: str
    key: paramiko.PKey | None
    public: str | None

    @contextmanager
    def login(self) -> Iterator[dict[str, Any]]:
        """Arguments for paramiko's `connect`. An agent connection cannot be shared between threads."""
        if self.key or not self.public:
            yield {"pkey": self.key, "allow_agent": not self.key, "look_for_keys": False}
            return
        with closing(paramiko.Agent()) as agent:
            # Only this one is offered: sshd hangs up after a few wrong keys.
            key = next((key for key in agent.get_keys() if key.get_base64() == self.public), None)
            yield {"pkey": key, "allow_agent": False, "look_for_keys": False}


def own_key_path() -> Path:
    return launcher_home() / "keys" / "id_ed25519"


def make_own_key() -> None:
    """The key for users who name none. One serves all runs of this computer."""
    if not own_key_path().exists():
        write_once(own_key_path(), _as_openssh(ed25519.Ed25519PrivateKey.generate()))


def own_identity() -> Identity | None:
    # Path.exists raises if the folder cannot be entered.
    key = load_private_key(own_key_path(), None) if os.access(own_key_path(), os.F_OK) else None
    return Identity(f"the key {own_key_path()}", key, key.get_base64()) if key else None


def find_identity(access: AccessSettings, key_name: str | None, public: str | None) -> Identity:
    """The key that opens nodes with the key pair `key_name`, whose public half is `public` if known."""
    path = access.ssh_key_path
    key = load_private_key(Path(path).expanduser(), access.ssh_key_passphrase) if path else None
    if key and public not in (None, key.get_base64()):
        raise SettingsError(
            f"{path} is not the private key of the key pair {key_name}.\n"
            "Point SSH_KEY_PATH at that pair's key, or KEY_NAME at this key's pair."
        )
    if key:
        return Identity(f"the key {path}", key, key.get_base64())
    if (own := own_identity()) and key_name and key_name == pair_name(str(own.public)):
        return own
    if any(public in (None, offered) for offered in agent_keys()):
        return Identity("the SSH agent's key", None, public)
    if path:
        raise PassphraseNeeded(
            f"The key {path} is encrypted.\nAdd it to your agent with ssh-add, or set LAUNCHER_SSH_KEY_PASSPHRASE."
        )
    advice = "Set SSH_KEY_PATH (or --ssh_key_path), or add the key to your agent with ssh-add."
    if str(key_name).startswith(PAIR_PREFIX):
        advice += " A key that the launcher made is ~/.launcher/keys/id_ed25519 on the computer that launched the run."
    raise SettingsError(f"There is no private key for the key pair {key_name}.\n{advice}")


def pair_name(public: str) -> str:
    """Derived from the key, so that a key pair of this name is always the right one, whoever made it first."""
    return f"{PAIR_PREFIX}{hashlib.sha256(public.encode()).hexdigest()[:16]}"


def agent_keys() -> list[str]:
    try:
        with closing(paramiko.Agent()) as agent:
            return [key.get_base64() for key in agent.get_keys()]
    except paramiko.SSHException:
        return []


def load_private_key(path: Path, passphrase: str | None) -> paramiko.PKey | None:
    """None if the key is encrypted and there is no passphrase. paramiko alone cannot read PKCS#8."""
    try:
        data = path.read_bytes().replace(b"\r\n", b"\n")
    except OSError as error:
        raise SettingsError(f"Cannot read the SSH key {path}: {error.strerror}. Check SSH_KEY_PATH.") from error
    openssh = b"BEGIN OPENSSH PRIVATE KEY" in data
    load: Any = serialization.load_ssh_private_key if openssh else serialization.load_pem_private_key
    try:
        key = load(data, None)
    except (TypeError, ValueError, UnsupportedAlgorithm) as error:
        if not isinstance(error, TypeError) and "password" not in str(error):
            raise SettingsError(
                f"{path} is not a private key in OpenSSH or PEM format. "
                "SSH_KEY_PATH must name the private key, not a .pub or .ppk file."
            ) from error
        if not passphrase:
            return None
        try:
            key = load(data, passphrase.encode())
        except ValueError as wrong:
            raise SettingsError(f"The passphrase does not open {path}.") from wrong
    for kind, key_class in _KEY_CLASSES.items():
        if isinstance(key, kind):
            return key_class.from_private_key(io.StringIO(_as_openssh(key).decode()))
    raise SettingsError(f"{path} is not an RSA, Ed25519 or ECDSA key.")


def _as_openssh(key: Any) -> bytes:
    form = (serialization.Encoding.PEM, serialization.PrivateFormat.OpenSSH, serialization.NoEncryption())
    return bytes(key.private_bytes(*form))


def host_key_path(node_id: str) -> Path:
    """Pinned by node id, not address: clouds hand addresses on to other machines."""
    return launcher_home() / "host_keys" / f"{node_id}.json"


def pinned_host_key(node_id: str) -> paramiko.PKey | None:
    pin = _read_pin(node_id)
    return parse_public_key(pin.get("type", ""), pin.get("key", ""))


def is_pinned_unchecked(node_id: str) -> bool:
    return bool(_read_pin(node_id).get("unchecked"))


def _read_pin(node_id: str) -> dict[str, Any]:
    """A damaged pin counts as none, so the next login is checked as a first one."""
    try:
        return read_document(host_key_path(node_id)) or {}
    except SettingsError:
        return {}


def parse_public_key(kind: str, base64: str) -> paramiko.PKey | None:
    try:
        entry = paramiko.hostkeys.HostKeyEntry.from_line(f"node {kind} {base64}")
    except (paramiko.hostkeys.InvalidHostKey, paramiko.SSHException, ValueError):
        return None
    return entry.key if entry else None


def pin_host_key(node_id: str, key: paramiko.PKey, *, unchecked: bool) -> None:
    write_document(host_key_path(node_id), {"type": key.get_name(), "key": key.get_base64(), "unchecked": unchecked})


def forget_host_key(node_id: str) -> None:
    with suppress(OSError):
        host_key_path(node_id).unlink()
