"""What an instance costs, in US dollars an hour."""

import json
import math
from collections.abc import Collection
from datetime import datetime, timezone

from launcher.concurrency import in_parallel
from launcher.providers.ec2.api import Aws

Prices = dict[tuple[str, str], float]
"""By instance type and zone."""


def look_up_prices(aws: Aws, types: Collection[str], zones: Collection[str], *, spot: bool) -> Prices:
    """Return the prices, or raise if a type has none. A spot price may be missing for some zones."""
    if not spot:
        prices = in_parallel(lambda name: _on_demand_price(aws, name), types)
        return {(name, zone): price for name, price in zip(types, prices, strict=True) for zone in zones}
    history = aws.listing(
        "ec2:DescribeSpotPriceHistory",
        "SpotPriceHistory",
        doing="look up spot prices",
        InstanceTypes=list(types),
        ProductDescriptions=["Linux/UNIX"],
        StartTime=datetime.now(timezone.utc),
    )
    latest_last = sorted(history, key=lambda entry: entry["Timestamp"])
    found = {(entry["InstanceType"], entry["AvailabilityZone"]): _price(entry["SpotPrice"]) for entry in latest_last}
    if not any(all((name, zone) in found for name in types) for zone in zones):
        raise LookupError
    return found


def _on_demand_price(aws: Aws, name: str) -> float:
    wanted = {
        "instanceType": name,
        "regionCode": aws.region,
        "operatingSystem": "Linux",
        "tenancy": "Shared",
        "preInstalledSw": "NA",
        "capacitystatus": "Used",
        "marketoption": "OnDemand",
    }
    filters = [{"Type": "TERM_MATCH", "Field": field, "Value": value} for field, value in wanted.items()]
    products = aws.listing(
        "pricing:GetProducts", "PriceList", doing="look up prices", ServiceCode="AmazonEC2", Filters=filters
    )
    terms = (term for product in products for term in json.loads(product)["terms"]["OnDemand"].values())
    dimensions = (dimension for term in terms for dimension in term["priceDimensions"].values())
    return _price(max(float(dimension["pricePerUnit"]["USD"]) for dimension in dimensions))


def _price(value: str | float) -> float:
    if not 0 < float(value) < math.inf:
        raise ValueError(value)
    return float(value)
