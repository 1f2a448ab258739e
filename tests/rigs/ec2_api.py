"""WSGI middleware around moto that is strict where moto would hide a bug, and injects faults."""

import io
import json
import re
import threading
import time
from contextlib import contextmanager
from urllib.parse import urlencode
from xml.sax.saxutils import escape

from tests.rigs.account import DEFAULT_ACCOUNT_ID, ec2_backends

from moto.moto_server.werkzeug_app import DomainDispatcherApplication, create_backend_app  # isort: skip
from werkzeug.wrappers import Request, Response  # isort: skip


class Refusal(Exception):
    def __init__(self, code, message="Refused by the simulated EC2", status=400):
        error = f"<Error><Code>{code}</Code><Message>{escape(message)}</Message></Error>"
        self.response = Response(f"<Response><Errors>{error}</Errors></Response>", status, mimetype="text/xml")


def listed(params, prefix):
    return [value for key, value in params.items() if re.fullmatch(rf"{prefix}\.\d+", key)]


class Ec2Api:
    """A fault is a dict with `action` and `code`, and optionally `status`, `times`, `when` (parameters that must
    match) and `after` (the call takes effect, and only its answer is lost)."""

    def __init__(self, account):
        self.account = account
        self.lock = threading.Lock()
        self._moto = DomainDispatcherApplication(create_backend_app)

    def __call__(self, environ, start_response):
        request = Request(environ)
        with self.lock:
            try:
                if request.path.startswith("/rig/"):
                    response = Response(json.dumps(getattr(self.account, request.path[5:])(**request.json)))
                else:
                    response = self._answer(request, request.form.to_dict())
            except Refusal as refusal:
                response = refusal.response
        return response(environ, start_response)

    def keep_time(self):
        while True:
            time.sleep(0.05)
            with self.lock:
                self.account.advance()

    def _answer(self, request, params):
        action = params.get("Action")
        self.account.calls.append(dict(params))
        backend = ec2_backends[DEFAULT_ACCOUNT_ID][request.headers["Authorization"].split("/")[2]]
        self._inject(params, after=False)
        token = action == "RunInstances" and params.get("ClientToken")
        if token in self.account.answers:
            earlier, response = self.account.answers[token]
            if earlier != params:
                raise Refusal("IdempotentParameterMismatch")
        else:
            sent = dict(params)
            getattr(self, f"_before_{action}", lambda *_: None)(backend, sent)
            with self._new_instances_hidden(backend):
                response = self._call_moto(request, sent)
            if action == "RunInstances":  # The public address comes later.
                response.data = re.sub(rb"<(ipAddress|association)>.*?</\1>", b"", response.data, flags=re.DOTALL)
            if token and response.status_code == 200:
                self.account.answers[token] = params, response
            for group in backend.describe_security_groups():
                self.account.is_new(group.id)
            self.account.advance()
        self._inject(params, after=True)
        return response

    def _call_moto(self, request, params):
        body = urlencode(params).encode()
        environ = {**request.environ, "wsgi.input": io.BytesIO(body), "CONTENT_LENGTH": str(len(body))}
        return Response.from_app(self._moto, environ, buffered=True)

    def _inject(self, params, after):
        for fault in self.account.config["faults"]:
            matches = {"Action": fault["action"], **fault.get("when", {})}.items() <= params.items()
            if matches and fault.get("after", False) == after and fault.get("times") != 0:
                fault["times"] = fault.get("times", -1) - 1
                raise Refusal(fault["code"], status=fault.get("status", 400))

    @contextmanager
    def _new_instances_hidden(self, backend):
        hidden = {
            name: backend.reservations.pop(name) for name in list(backend.reservations) if self.account.is_new(name)
        }
        yield
        backend.reservations.update(hidden)
        for name in backend.reservations:
            self.account.is_new(name)

    def _before_RunInstances(self, backend, params):
        if len(params.get("ClientToken", "")) > 64:
            raise Refusal("InvalidParameterValue", "The client token is too long")
        for key, value in params.items():
            if key.startswith("TagSpecification") and (len(value) > 256 or value.startswith("aws:")):
                raise Refusal("InvalidParameterValue", f"Bad tag {value}")
        if "SubnetId" in params and listed(params, "SecurityGroup"):
            raise Refusal("InvalidParameterCombination", "A group name cannot be used with a subnet")
        params["MinCount"] = params["MaxCount"]
        default_subnet = next(iter(backend.get_default_subnets().values()))
        subnet = backend.get_subnet(params.setdefault("SubnetId", default_subnet.id))
        for group_id in listed(params, "SecurityGroupId"):
            group = backend.get_security_group_from_id(group_id)
            if not group or self.account.is_new(group_id):
                raise Refusal("InvalidGroup.NotFound")
            if group.vpc_id != subnet.vpc_id:
                raise Refusal("InvalidParameter", "The group and the subnet belong to different networks")
        wanted = {"instance-type": [params["InstanceType"]], "location": [subnet.availability_zone]}
        if not backend.describe_instance_type_offerings("availability-zone", wanted):
            raise Refusal("Unsupported", "That type is not offered in that zone")

    def _before_AuthorizeSecurityGroupIngress(self, backend, params):
        if self.account.is_new(params["GroupId"]):
            raise Refusal("InvalidGroup.NotFound")

    def _before_DeleteSecurityGroup(self, backend, params):
        for instance in backend.all_instances():
            if instance.state != "terminated" and params["GroupId"] in [each.id for each in instance.security_groups]:
                raise Refusal("DependencyViolation")

    def _before_StartInstances(self, backend, params):
        if any(backend.get_instance(each).state != "stopped" for each in listed(params, "InstanceId")):
            raise Refusal("IncorrectInstanceState")

    def _before_DescribeInstances(self, backend, params):
        if not listed(params, "InstanceId"):
            params["MaxResults"] = "1"  # One reservation a page, so that code which ignores paging shows.
        for key, name in list(params.items()):
            if found := re.fullmatch(r"(Filter\.\d+)\.Name", key):
                values = listed(params, rf"{found[1]}\.Value")
                if len(values) > 200:
                    raise Refusal("FilterLimitExceeded")
                if name == "key-name":  # moto knows no wildcards here.
                    matching = [each for each in backend.key_pairs if _matches_wildcards(values[0], each)]
                    params.update({f"{found[1]}.Value.{n + 1}": each for n, each in enumerate(matching)})


def _matches_wildcards(pattern, text):
    parts = re.findall(r"\\.|.", pattern)
    return re.fullmatch("".join({"*": ".*", "?": ".?"}.get(part, re.escape(part[-1])) for part in parts), text)
