"""The address at which the other hosts reach each one. How this computer reaches it says little about that."""

from collections import Counter
from collections.abc import Callable, Mapping

from launcher.errors import SettingsError
from launcher.events import Alert, Event
from launcher.providers.base import TASK_PORTS
from launcher.providers.hosts.machine import Machine
from launcher.providers.hosts.ssh_access import HostConnector, ask
from launcher.remote.ssh.config import Destination

PROBE_SECONDS = 20


def peer_addresses(
    reach: HostConnector, machines: Mapping[Destination, Machine], remark: Callable[[Event], None]
) -> dict[Destination, str]:
    """For each host, the first of its addresses that the next machine in the list gets an answer from."""
    distinct = {machine.boot: machine for machine in machines.values()}
    if len(distinct) == 1:
        return {host: [*machine.addresses, "127.0.0.1"][0] for host, machine in machines.items()}
    # An address that several have, such as Docker's 172.17.0.1, leads each of them to itself.
    owners = Counter(address for machine in distinct.values() for address in machine.addresses)
    hosts = list(machines)
    candidates: dict[Destination, list[str]] = {}
    witnesses: dict[Destination, Destination] = {}
    for index, (host, machine) in enumerate(machines.items()):
        candidates[host] = [
            address
            for address in dict.fromkeys([*machine.addresses, reach.endpoint(host).address])
            if owners[address] < 2 and ":" not in address and not address.startswith(("127.", "localhost"))
        ]
        if not candidates[host]:
            raise SettingsError(f"{host} has no IPv4 address of its own, which the other hosts need to reach it.")
        witnesses[host] = next(each for each in hosts[index:] + hosts if machines[each].boot != machine.boot)

    def to_try(witness: Destination) -> list[str]:
        return [address for host in hosts if witnesses[host] == witness for address in candidates[host]]

    taken = {port for machine in machines.values() for port in machine.taken_ports}
    port = str(next(each for each in TASK_PORTS if each not in taken))
    reached, _ = reach.visit(
        witnesses.values(), lambda host, shell: ask(shell, "reach", port, *to_try(host))["reached"], PROBE_SECONDS
    )
    addresses = {}
    for host, witness in witnesses.items():
        answering = [address for address in candidates[host] if address in reached.get(witness, ())]
        addresses[host] = (answering or candidates[host])[0]
        if not answering:
            silence = f"{witness} gets no answer from {host} at {' or '.join(candidates[host])}, port {port}."
            need = f"They need TCP ports {TASK_PORTS[0]} to {TASK_PORTS[-1]} open between the hosts."
            remark(Alert(f"{silence} Tasks will try {addresses[host]}. {need}"))
    return addresses
