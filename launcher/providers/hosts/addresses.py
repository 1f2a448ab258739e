"""Find the address at which the other hosts reach a host, which may not be the one that this computer uses."""

from collections import Counter
from collections.abc import Mapping

from launcher.errors import SettingsError
from launcher.events import Alert
from launcher.providers.base import TASK_PORTS
from launcher.providers.hosts.machine import Machine
from launcher.providers.hosts.ssh_access import HostConnector, HostShell, run_host_script
from launcher.remote.ssh.config import Destination

LOOPBACK = "127.0.0.1"
PROBE_SECONDS = 20


def peer_addresses(
    connector: HostConnector, machines: Mapping[Destination, Machine]
) -> tuple[dict[Destination, str], list[Alert]]:
    """Return each host's first address that answers the next machine in the list, and a warning where none does."""
    distinct = {machine.boot: machine for machine in machines.values()}
    if len(distinct) == 1:
        return {host: [*machine.addresses, LOOPBACK][0] for host, machine in machines.items()}, []
    # An address that several have, such as Docker's 172.17.0.1, leads each of them to itself.
    owners = Counter(address for machine in distinct.values() for address in machine.addresses)
    hosts = list(machines)
    candidates: dict[Destination, list[str]] = {}
    peers: dict[Destination, Destination] = {}
    for index, (host, machine) in enumerate(machines.items()):
        candidates[host] = [
            address
            for address in dict.fromkeys([*machine.addresses, machine.endpoint.address])
            if owners[address] < 2 and ":" not in address and not address.startswith(("127.", "localhost"))
        ]
        if not candidates[host]:
            raise SettingsError(f"{host} has no IPv4 address of its own, which the other hosts need to reach it.")
        peers[host] = next(peer for peer in hosts[index:] + hosts if machines[peer].boot != machine.boot)
    taken = {port for machine in machines.values() for port in machine.taken_ports}
    port = next(port for port in TASK_PORTS if port not in taken)

    def try_addresses(shell: HostShell) -> list[str]:
        to_try = [address for host in hosts if peers[host] == shell.host for address in candidates[host]]
        return run_host_script(shell, "try_addresses", str(port), *to_try)["reached"]

    reached, _ = connector.run_on(peers.values(), try_addresses, PROBE_SECONDS)
    addresses = {}
    alerts = []
    for host, peer in peers.items():
        answering = [address for address in candidates[host] if address in reached.get(peer, ())]
        addresses[host] = (answering or candidates[host])[0]
        if not answering:
            silence = f"{peer} gets no answer from {host} at {' or '.join(candidates[host])}, port {port}."
            need = f"They need TCP ports {TASK_PORTS[0]} to {TASK_PORTS[-1]} open between the hosts."
            alerts.append(Alert(f"{silence} Tasks will try {addresses[host]}. {need}"))
    return addresses, alerts
