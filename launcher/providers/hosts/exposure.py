"""Check who could reach the tasks' ports. They ask for no login, so they must not answer on the internet."""

import ipaddress
import socket
from collections.abc import Mapping, Sequence

from launcher.concurrency import in_parallel
from launcher.errors import Problems, SettingsError
from launcher.events import Alert
from launcher.providers.base import TASK_PORTS
from launcher.providers.hosts.addresses import LOOPBACK
from launcher.providers.hosts.machine import Machine
from launcher.remote.ssh.config import Destination, Endpoint
from launcher.types import Slot

PROBE_SECONDS = 2
PORTS = f"TCP ports {TASK_PORTS[0]} to {TASK_PORTS[-1]}"
OPT_IN = f"close {PORTS} to all but the hosts with a firewall, and give --allow_open_ports."
EXPOSED = "would answer on a public address, and take orders from anyone"
Machines = Mapping[Destination, Machine]


def check_ports(
    slots: Sequence[Slot], machines: Machines, addresses: Mapping[Destination, str], allow_open_ports: bool
) -> list[Alert]:
    """Refuse a job whose ports would be open to the internet, or return what the user should know about them."""
    if any(slot.listens for slot in slots):
        return _check_servers(machines, addresses, allow_open_ports)
    if allow_open_ports or not any(slot.may_listen for slot in slots):
        return []
    if not (exposed := _describe_exposed(machines, dict.fromkeys(addresses))):
        return []
    if len(slots) > 1:
        raise SettingsError(
            f"The ports on which the command's tasks meet {EXPOSED}: {exposed}.\n"
            f"Use hosts without a public address, or {OPT_IN}"
        )
    return [Alert(f"Any port that the command opens, as torchrun does, may answer on a public address: {exposed}.")]


def _check_servers(machines: Machines, addresses: Mapping[Destination, str], allow_open_ports: bool) -> list[Alert]:
    advice = f"Keep {PORTS} closed to all but the hosts themselves."
    if allow_open_ports:
        return [Alert(f"TensorFlow's servers will listen on every interface and take orders from anyone. {advice}")]
    if set(addresses.values()) == {LOOPBACK}:
        return []
    Problems(
        SettingsError(
            f"The other hosts reach {host} at {address}, which is on none of its network interfaces, so "
            f"TensorFlow's servers cannot be tied to one.\nReach the host by an address of its own, or {OPT_IN}"
        )
        for host, address in addresses.items()
        if not _can_be_confined(machines[host], address)
    ).raise_all()
    if exposed := _describe_exposed(machines, addresses):
        raise SettingsError(
            f"TensorFlow's servers {EXPOSED}: {exposed}.\n"
            f"Reach the hosts by their addresses on a private interface (see --jump_host), or {OPT_IN}"
        )
    names = ", ".join(dict.fromkeys(machines[host].interfaces.get(own) or own for host, own in addresses.items()))
    return [Alert(f"TensorFlow's servers will answer only on {names}, but take orders from anyone there. {advice}")]


def _can_be_confined(machine: Machine, address: str) -> bool:
    """Return whether other machines' packets for this address arrive on the interface that has it."""
    interface = machine.interfaces.get(address)
    return address in machine.addresses and not (interface and interface == machine.interfaces.get(LOOPBACK))


def _describe_exposed(machines: Machines, tied_to: Mapping[Destination, str | None]) -> str:
    found = in_parallel(lambda host: _public_addresses(machines[host], tied_to[host]), tied_to)
    return "; ".join(f"{host} at {' and '.join(public)}" for host, public in zip(tied_to, found, strict=True) if public)


def is_public(address: str) -> bool:
    return ipaddress.ip_address(address).is_global


def _public_addresses(machine: Machine, tied_to: str | None) -> list[str]:
    """Return where a server would answer the internet, if it is tied to that address's interface or to none."""
    reachable = [
        address
        for address in dict.fromkeys([*machine.addresses, *machine.interfaces])
        if tied_to is None or machine.interfaces.get(address) == machine.interfaces.get(tied_to)
    ]
    if public := [address for address in reachable if is_public(address)]:
        return public
    # A cloud's machine does not know its public address: that is translated to the one at which SSH arrives.
    if machine.ssh_address not in reachable or machine.endpoint.hops:
        return []
    port = next(port for port in TASK_PORTS if port not in machine.taken_ports)
    return [address for address in _resolve(machine.endpoint) if is_public(address) and _answers(address, port)]


def _resolve(endpoint: Endpoint) -> list[str]:
    try:
        found = socket.getaddrinfo(endpoint.address, endpoint.port, type=socket.SOCK_STREAM)
    except OSError as error:
        raise SettingsError(f"Cannot tell whether {endpoint.address} is a public address: {error}.") from error
    return list(dict.fromkeys(str(address[0]) for *_, address in found))


def _answers(address: str, port: int) -> bool:
    """Return whether no firewall is in the way. Nothing listens yet, so a refusal is an answer."""
    try:
        socket.create_connection((address, port), PROBE_SECONDS).close()
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return True
