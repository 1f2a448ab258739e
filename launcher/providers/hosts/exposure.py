"""Who could reach the tasks' ports. They ask for no login, so they must not answer on the internet."""

import ipaddress
import socket
from collections.abc import Mapping

from launcher.errors import SettingsError
from launcher.providers.base import TASK_PORTS
from launcher.providers.hosts.machine import Machine
from launcher.remote.ssh.config import Destination, Endpoint

LOOPBACK = "127.0.0.1"
PROBE_SECONDS = 2
PORTS = f"TCP ports {TASK_PORTS[0]} to {TASK_PORTS[-1]}"
OPT_IN = f"close {PORTS} to all but the hosts with a firewall, and give --allow_open_ports."


def is_public(address: str) -> bool:
    return ipaddress.ip_address(address).is_global


def public_addresses(machine: Machine, endpoint: Endpoint, tied_to: str | None) -> list[str]:
    """Return where a server would answer the internet, if it is tied to that address's interface or to none."""
    reachable = [
        address
        for address in dict.fromkeys([*machine.addresses, *machine.interfaces])
        if tied_to is None or machine.interfaces.get(address) == machine.interfaces.get(tied_to)
    ]
    if public := [address for address in reachable if is_public(address)]:
        return public
    # A cloud's machine does not know its public address: that is translated to the one at which SSH arrives.
    if machine.ssh_address not in reachable or endpoint.hops:
        return []
    port = next(port for port in TASK_PORTS if port not in machine.taken_ports)
    return [address for address in _resolve(endpoint) if is_public(address) and _answers(address, port)]


def check_can_be_confined(host: Destination, machine: Machine, address: str) -> None:
    """Refuse an address, among several machines, whose packets arrive on an interface that does not have it."""
    interface = machine.interfaces.get(address)
    if address not in machine.addresses or (interface and interface == machine.interfaces.get(LOOPBACK)):
        raise SettingsError(
            f"The other hosts reach {host} at {address}, which is on none of its network interfaces, so "
            f"TensorFlow's servers cannot be tied to one.\nReach the host by an address of its own, or {OPT_IN}"
        )


def describe(exposed: Mapping[Destination, list[str]]) -> str:
    return "; ".join(f"{host} at {' and '.join(addresses)}" for host, addresses in exposed.items())


def refusal(exposed: Mapping[Destination, list[str]], *, is_confined: bool) -> SettingsError:
    who = "TensorFlow's servers" if is_confined else "The ports on which the command's tasks meet"
    private = "Reach the hosts by their addresses on a private interface (see --jump_host), or "
    return SettingsError(
        f"{who} would answer on a public address, and take orders from anyone: {describe(exposed)}.\n"
        f"{private if is_confined else 'Use hosts without a public address, or '}{OPT_IN}"
    )


def _resolve(endpoint: Endpoint) -> list[str]:
    try:
        found = socket.getaddrinfo(endpoint.address, endpoint.port, type=socket.SOCK_STREAM)
    except OSError as error:
        raise SettingsError(f"Cannot tell whether {endpoint.address} is a public address: {error}.") from error
    return list(dict.fromkeys(str(address[0]) for *_, address in found))


def _answers(address: str, port: int) -> bool:
    """Nothing listens yet, so a refusal is an answer. A firewall is silent, or says that there is no route."""
    try:
        socket.create_connection((address, port), PROBE_SECONDS).close()
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return True
