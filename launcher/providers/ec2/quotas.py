"""EC2's limits on an account's running vCPUs, by region, family and market."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from launcher.errors import CloudError
from launcher.providers.ec2 import instances
from launcher.providers.ec2.api import Aws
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


def advice(region: str, quota: Quota | None, *, spot: bool) -> str:
    named = f"quota for {quota.title} ({quota.code})" if quota else "quota for this type"
    fewer = "launch fewer or smaller nodes" + ", or leave out --spot" * spot
    return f"Ask Service Quotas in {region} to raise the EC2 vCPU {named}, or {fewer}."


def shortages(aws: Aws, catalog: Catalog, starting: Sequence[str], *, spot: bool) -> list[CloudError]:
    """`starting` has the type of each instance that would start."""

    def vcpus(types: Sequence[str], quota: Quota) -> int:
        counts = Counter(name for name in types if quota_of(name, spot=spot) == quota)
        return sum(found.vcpus * count for name, count in counts.items() if (found := catalog.find(name)))

    quotas = sorted({quota for name in set(starting) if (quota := quota_of(name, spot=spot))})
    limits = {quota: _limit(aws, quota) for quota in quotas}
    running = instances.describe(aws, instances.exactly("instance-state-name", "pending", "running")) if quotas else []
    found = []
    for quota, limit in limits.items():
        needed, used = vcpus(starting, quota), vcpus([node.type for node in running if node.spot == spot], quota)
        if needed + used > limit:
            facts = (
                f"The launch needs {needed} more vCPUs of {quota.title}. The quota is {limit}, and {used} are in use."
            )
            found.append(CloudError(f"{facts}\n{advice(aws.region, quota, spot=spot)}"))
    return found


def _limit(aws: Aws, quota: Quota) -> int:
    answer = aws.call("servicequotas:GetServiceQuota", doing="look up quotas", ServiceCode="ec2", QuotaCode=quota.code)
    return int(answer["Quota"]["Value"])
