"""The simulated EC2's process: `python -m tests.rigs.ec2_server FOLDER`. It lives until its input closes."""

import gc
import json
import logging
import os
import sys
import threading
from functools import cache
from pathlib import Path

from werkzeug.serving import make_server

from tests.rigs.account import Account
from tests.rigs.ec2_api import Ec2Api
from tests.rigs.hosts import Network
from tests.rigs.isolation import MARK, refuse_other_connections

from moto import backends  # isort: skip
from moto.core import responses, serialize  # isort: skip


def spare_moto_repeated_work():
    """Each of these takes a tenth to a fifth of a call's time."""
    responses.method_names_from_class = cache(responses.method_names_from_class)
    modules = list(backends.list_of_moto_modules())
    backends.list_of_moto_modules = lambda: modules
    serialize.xmltodict._validate_name = lambda *_: None


if __name__ == "__main__":
    refuse_other_connections()
    gc.set_threshold(50_000)
    spare_moto_repeated_work()
    os.umask(0o022)
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    network = Network(own_namespaces=os.environ[MARK] == "namespaces")
    api = Ec2Api(Account(network, Path(sys.argv[1])))
    server, for_nodes = (make_server(host, 0, api, threaded=True) for host in ("127.0.0.1", network.gateway))
    network.aws_url = f"http://{network.gateway}:{for_nodes.port}"
    for work in (server.serve_forever, for_nodes.serve_forever, api.keep_time):
        threading.Thread(target=work, daemon=True).start()
    print(
        json.dumps({"url": f"http://127.0.0.1:{server.port}", "user": network.user, "port": network.port}), flush=True
    )
    sys.stdin.read()
    with api.lock:
        api.account.reset()
        network.close()
