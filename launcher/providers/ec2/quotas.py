"""EC2's limits on an account's running vCPUs, by region, family and market."""

import re
import shlex
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from launcher.errors import CloudError, OverQuota
from launcher.providers.ec2 import instances
from launcher.providers.ec2.api import Aws, AwsError
from launcher.providers.ec2.catalog import Catalog

SPOT_EXCEEDED = "MaxSpotInstanceCountExceeded"
EXCEEDED = ("VcpuLimitExceeded", "InstanceLimitExceeded", SPOT_EXCEEDED)
FAMILIES = {
    r"(a|c|d|h|i|im|is|m|r|t|z)\d": ("Standard", "L-1216C47A", "L-34B43A08"),
    r"(g|gr|vt)\d": ("G and VT", "L-DB2E81BA", "L-3819A6DF"),
    r"p\d": ("P", "L-417A185B", "L-7212CCBC"),
}


class Quota(NamedTuple):
    title: str
    code: str


def quota_of(instance_type: str, *, spot: bool) -> Quota | None:
    for pattern, (family, on_demand, on_spot) in FAMILIES.items():
        if re.match(pattern, instance_type):
            return Quota(f"{'spot' if spot else 'on-demand'} {family} instances", on_spot if spot else on_demand)
    return None


def limit_of(aws: Aws, quota: Quota) -> int:
    found = aws.call("servicequotas:GetServiceQuota", doing="look up quotas", ServiceCode="ec2", QuotaCode=quota.code)
    return int(found["Quota"]["Value"])


def with_advice(error: AwsError, aws: Aws, instance_type: str, *, spot: bool) -> CloudError:
    """Return the error of a call that starts instances, with what to do if a quota caused it."""
    if error.code not in EXCEEDED:
        return CloudError(str(error))
    return CloudError(f"{error}\n{_advice(aws, quota_of(instance_type, spot=spot), 'VCPUS', spot=spot)}")


def shortages(aws: Aws, catalog: Catalog, starting: Sequence[str], *, spot: bool) -> list[OverQuota]:
    """Return an error for every quota that is too low. `starting` has the type of every instance that would start."""

    def vcpus(types: Sequence[str], quota: Quota) -> int:
        counts = Counter(name for name in types if quota_of(name, spot=spot) == quota)
        return sum(found.vcpus * count for name, count in counts.items() if (found := catalog.find(name)))

    quotas = sorted({quota for name in set(starting) if (quota := quota_of(name, spot=spot))})
    limits = {quota: limit_of(aws, quota) for quota in quotas}
    running = instances.in_states(aws, "pending", "running") if quotas else []
    counted = [node.type for node in running if node.spot == spot and not node.is_prepaid]
    found = []
    for quota, limit in limits.items():
        needed, used = vcpus(starting, quota), vcpus(counted, quota)
        if needed + used > limit:
            need = f"The launch needs {needed} more vCPUs of {quota.title}."
            advice = _advice(aws, quota, str(needed + used), spot=spot)
            found.append(OverQuota(f"{need} The quota is {limit}, and {used} are in use.\n{advice}"))
    return found


def _advice(aws: Aws, quota: Quota | None, vcpus: str, *, spot: bool) -> str:
    options = f"Launch fewer or smaller nodes, {'leave out --spot, ' if spot else ''}or ask AWS to raise"
    if not quota:
        return f"{options} this type's EC2 vCPU quota in {aws.region}, in the Service Quotas console."
    return f"{options} the quota for {quota.title}, which can take days:\n{increase_command(aws, quota, vcpus)}"


def increase_command(aws: Aws, quota: Quota, wanted: str) -> str:
    words = ["aws", "service-quotas", "request-service-quota-increase", f"--region={aws.region}"]
    if (profile := aws.session.boto.profile_name) != "default":
        words.append(f"--profile={profile}")
    return shlex.join([*words, "--service-code=ec2", f"--quota-code={quota.code}", f"--desired-value={wanted}"])
