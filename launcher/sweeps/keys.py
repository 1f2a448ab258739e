"""The key under which a cell's result is stored: a digest of all the settings that decide that result."""

import hashlib
import json
import os
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

from launcher.settings.declaration import Pairs, changed_settings, names_in
from launcher.settings.groups import AccessSettings, LimitSettings, Settings, TelemetrySettings
from launcher.state.sweep_record import EnvDigests
from launcher.types import short_digest
from launcher.workloads.registry import WORKLOADS

SAME_FOR_ALL = ("run", "owner", "down", "quiet")
NOT_IN_KEY = {*SAME_FOR_ALL, *names_in(LimitSettings, AccessSettings, TelemetrySettings)}
NOT_IN_KEY |= {"key_name", "security_group", "tags", "output", "profile", "allow_open_ports"}
NOT_IN_KEY |= {"max_attempts", "max_interruptions", "start_timeout", "stall_timeout", "check"}
"""These do not affect a result, so a sweep can resume with other values."""

_as_json = json.JSONEncoder(sort_keys=True).encode


class Changes:
    """Does what `Settings.changed` does for many cells. They share most groups, so it reads each group only once."""

    def __init__(self) -> None:
        self._by_id: dict[int, dict[str, Any]] = {}
        self._groups: list[Any] = []  # They are kept, so that no other gets the same id.

    def of(self, settings: Settings) -> dict[str, Any]:
        changed: dict[str, Any] = {}
        for group in settings.groups:
            if (own := self._by_id.get(id(group))) is None:
                own = self._by_id[id(group)] = {name: getattr(group, name) for name in changed_settings(group)}
                self._groups.append(group)
            changed |= own
        return changed


def cell_key(settings: Settings, changes: Changes, varied: Collection[str], env_digests: Mapping[Pairs, str]) -> str:
    """Digest the settings that are not at their default, so that the key stays when a release adds a setting."""
    changed = {**WORKLOADS[settings.job.workload].sweep_rules.key_extras(settings), **changes.of(settings)}
    deciding = {name: value for name, value in changed.items() if name not in NOT_IN_KEY or name in varied}
    if deciding.get("placement_group") is False:  # Stored keys leave it out, because it was their default.
        del deciding["placement_group"]
    if "env" in deciding:
        deciding["env"] = env_digests[deciding["env"]]
    if settings.job.upload or settings.job.setup:
        deciding["folder"] = os.getcwd()  # noqa: PTH109  (a Path takes longer to make than the key)
    return short_digest(_as_json(deciding), 16)


def digest_envs(envs: Sequence[Pairs], stored: EnvDigests | None) -> list[str]:
    """Return the slow digest of each value of `env`. The stored ones count if the values begin with theirs."""
    known: list[str] = []
    if stored and stored["of"] == _slow_digest(_as_json(envs[: len(stored["each"])])):
        known = stored["each"]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return [*known, *pool.map(_slow_digest, map(_as_json, envs[len(known) :]))]


def digests_to_store(envs: Sequence[Pairs], digests: list[str]) -> EnvDigests | None:
    """Return what spares the next command all slow digests but one. Nothing in it makes a guess any quicker."""
    return EnvDigests(of=_slow_digest(_as_json(envs)), each=digests) if len(digests) > 1 else None


@cache
def _slow_digest(secret: str) -> str:
    """Digest slowly, so that whoever reads the key cannot guess a password."""
    return hashlib.pbkdf2_hmac("sha256", secret.encode(), b"launcher sweep", 600_000).hex()
