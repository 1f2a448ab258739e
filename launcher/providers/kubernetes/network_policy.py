"""A run's NetworkPolicy. It belongs to the run's Jobs and goes with them, so `create` is the only right it needs."""

import hashlib
from collections.abc import Sequence

from launcher.errors import CloudError
from launcher.providers.kubernetes.api import Api, ApiError
from launcher.providers.kubernetes.manifests import POLICIES, Object, owner_references
from launcher.providers.kubernetes.snapshot import OURS


def owned_by(jobs: Sequence[Object], policy: Object) -> Object:
    """Return the policy as that of these Jobs."""
    # Named for its owners: a policy of earlier Jobs may still exist, and be removed a moment later.
    digest = hashlib.sha256(repr(sorted(job["metadata"]["uid"] for job in jobs)).encode()).hexdigest()[:6]
    metadata = {
        **policy["metadata"],
        "name": f"{policy['metadata']['name']}-{digest}",
        "labels": {**policy["metadata"]["labels"], **OURS},
        "ownerReferences": owner_references(jobs),
    }
    return {**policy, "metadata": metadata}


def create(api: Api, policy: Object, *, is_needed: bool, **query: str) -> bool:
    """Return whether the cluster has accepted the policy. Raise if it has not and the policy is needed."""
    try:
        api.create(POLICIES, policy, **query)
    except ApiError as error:
        if error.is_transient:
            raise
        if is_needed:
            raise CloudError(
                f"Without a NetworkPolicy, any pod could reach the tasks and give them orders. {error}\n"
                "If something else keeps other pods away, give --allow_open_ports."
            ) from error
        return False
    return True
