"""The EC2 key pair: the user's own, or one made from a key on this computer."""

import threading
from contextlib import suppress

from launcher.errors import CloudError, PassphraseNeeded, SettingsError
from launcher.providers.ec2 import instances
from launcher.providers.ec2.api import Aws
from launcher.remote.ssh import keys


class KeyPairs:
    def __init__(self, aws: Aws, keyring: keys.Keyring, key_path: str | None) -> None:
        self._aws = aws
        self._keyring = keyring
        self._key_path = key_path
        self._lock = threading.Lock()
        self._identities: dict[str | None, keys.Identity] = {}

    def identity(self, name: str | None, *, must_exist: bool = False) -> keys.Identity:
        """Return the private key for a key pair. A node keeps its key when the pair is deleted."""
        with self._lock:
            if name not in self._identities or must_exist:
                self._identities[name] = self._keyring.for_key_pair(name, self._public_key(name, must_exist))
            return self._identities[name]

    def identity_to_import(self) -> keys.Identity | None:
        """Return the key for a launch that names no key pair, or None until the launcher's own has been made."""
        if not self._key_path:
            return keys.own_identity()
        identity = self._keyring.for_key_pair(None, None)
        if not identity.key:
            raise PassphraseNeeded(
                f"The key {self._key_path} is encrypted, and must be opened to make a key pair of it.\n"
                "Set LAUNCHER_SSH_KEY_PASSPHRASE, or name its key pair with KEY_NAME."
            )
        return identity

    def create(self) -> str:
        """Import that key as a key pair and return its name. It is safe to repeat, also from two launches at once."""
        if not self._key_path:
            keys.make_own_key()
        identity = self.identity_to_import()
        assert identity and identity.key
        name = keys.pair_name(identity.key.get_base64())
        self._aws.call(
            "ec2:ImportKeyPair",
            ignoring=["InvalidKeyPair.Duplicate"],
            KeyName=name,
            PublicKeyMaterial=f"{identity.key.get_name()} {identity.key.get_base64()}".encode(),
            TagSpecifications=instances.tag_specifications({instances.FORMAT: "1"}, "key-pair"),
        )
        return name

    def _public_key(self, name: str | None, must_exist: bool) -> str | None:
        pairs = None
        with suppress(CloudError):  # Only a check: SSH will tell too.
            query = {"KeyNames": [str(name)], "IncludePublicKey": True}
            pairs = self._aws.brief.listing("ec2:DescribeKeyPairs", "KeyPairs", ignoring=["InvalidKeyPair"], **query)
        if must_exist and pairs == []:
            raise SettingsError(
                f"There is no key pair {name} in {self._aws.region}. Key pairs belong to one region: check KEY_NAME "
                "and --region, or leave KEY_NAME out to have one made."
            )
        words = pairs[0].get("PublicKey", "").split() if pairs else []
        return words[1] if len(words) > 1 and words[1].startswith("AAAA") else None
