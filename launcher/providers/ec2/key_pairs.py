"""The EC2 key pair: the user's own, or one made from a key on this computer."""

from contextlib import suppress

from launcher.errors import CloudError, PassphraseNeeded, SettingsError
from launcher.providers.ec2 import instances
from launcher.providers.ec2.api import Aws
from launcher.remote.ssh import keys
from launcher.settings.groups import AccessSettings


def find_identity(aws: Aws, access: AccessSettings, name: str | None, *, must_exist: bool) -> keys.Identity:
    """The private key for the key pair `name`. A node keeps its key when the pair is deleted."""
    pairs = None
    with suppress(CloudError):  # Only a check: SSH will tell too.
        pairs = aws.listing(
            "ec2:DescribeKeyPairs", "KeyPairs", ignoring=["InvalidKeyPair"], KeyNames=[str(name)], IncludePublicKey=True
        )
    if must_exist and pairs == []:
        raise SettingsError(
            f"There is no key pair {name} in {aws.region}. Key pairs belong to one region: check KEY_NAME and "
            "--region, or leave KEY_NAME out to have one made."
        )
    words = pairs[0].get("PublicKey", "").split() if pairs else []
    return keys.find_identity(access, name, words[1] if len(words) > 1 and words[1].startswith("AAAA") else None)


def identity_to_import(access: AccessSettings) -> keys.Identity | None:
    """For a launch that names no key pair. None until the launcher's own key has been made."""
    if not access.ssh_key_path:
        return keys.own_identity()
    identity = keys.find_identity(access, None, None)
    if not identity.key:
        raise PassphraseNeeded(
            f"The key {access.ssh_key_path} is encrypted, and must be opened to make a key pair of it.\n"
            "Set LAUNCHER_SSH_KEY_PASSPHRASE, or name its key pair with KEY_NAME."
        )
    return identity


def import_key_pair(aws: Aws, access: AccessSettings) -> str:
    """The pair's name. Safe to repeat, also from two launches at once."""
    if not access.ssh_key_path:
        keys.make_own_key()
    identity = identity_to_import(access)
    assert identity and identity.key
    name = keys.pair_name(identity.key.get_base64())
    aws.call(
        "ec2:ImportKeyPair",
        ignoring=["InvalidKeyPair.Duplicate"],
        KeyName=name,
        PublicKeyMaterial=f"{identity.key.get_name()} {identity.key.get_base64()}".encode(),
        TagSpecifications=instances.tag_specifications({instances.FORMAT: "1"}, "key-pair"),
    )
    return name
