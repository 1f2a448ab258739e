"""WSGI middleware around moto: permissions, faults, stale reads and client tokens."""

import io
import json
import os
import re
import socket
import threading
import time
from contextlib import contextmanager, nullcontext, suppress
from urllib.parse import urlencode

from tests.rigs import file_systems, iam, missing_calls, strictness
from tests.rigs.account import DEFAULT_ACCOUNT_ID, ec2_backends
from tests.rigs.isolation import RIG_ACCESS_KEY
from tests.rigs.wire import Refusal, xml

from moto.moto_server.werkzeug_app import DomainDispatcherApplication, create_backend_app  # isort: skip
from werkzeug.wrappers import Request, Response  # isort: skip


class Ec2Api:
    """The tests' own calls are not recorded, restricted, stale or faulty.

    A fault is a dict. It strikes the calls that match `action` and the parameters (or `Region`) in `when`, both
    optional, after letting `skip` of them pass, for `times` times or for good. With `after`, the call takes effect
    first. It answers with `code`, `message` and `status`, or does a `hang_up`, or sends `signal` to `pid`.
    With `then_all`, every later call gets that code too.
    """

    def __init__(self, account):
        self.account = account
        self.lock = threading.Lock()
        self._moto = DomainDispatcherApplication(create_backend_app)

    def __call__(self, environ, start_response):
        request = Request(environ)
        target = request.headers.get("X-Amz-Target")
        if request.path == "/address":  # Another service, which does not queue behind EC2's calls.
            return Response(f"{self.account.network.caller}\n")(environ, start_response)
        with self.lock:
            try:
                if request.path.startswith("/rig/"):
                    response = Response(json.dumps(getattr(self.account, request.path[5:])(**request.json)))
                elif "/s3/aws4_request" in request.headers.get("Authorization", ""):
                    response = self._answer_s3(request)
                elif file_systems.is_storage_call(request):
                    response = file_systems.answer(self.account, request, self._moto)
                elif target:
                    response = self._answer(request, {**json.loads(request.data), "Action": target.partition(".")[2]})
                else:
                    response = self._answer(request, request.form.to_dict())
            except Refusal as refusal:
                error = {"Code": refusal.code, "Message": refusal.message}
                response = xml("Response", {"Errors": {"Error": error}}, refusal.status)
                if target:
                    response.data = json.dumps({"__type": refusal.code, "message": refusal.message})
        return response(environ, start_response)

    def keep_time(self):
        while True:
            time.sleep(max(0.05, len(self.account.hosts) / 500))  # Each round looks at every host.
            with self.lock:
                self.account.advance()

    def _answer_s3(self, request):
        """`denied_s3` lists callers' access keys, alone or followed by a space and a method."""
        caller = request.headers["Authorization"].partition("=")[2].partition("/")[0]
        if {caller, f"{caller} {request.method}"} & set(self.account.config["denied_s3"]):
            return xml("Error", {"Code": "AccessDenied", "Message": "Access Denied"}, 403)
        return Response.from_app(self._moto, request.environ, buffered=True)

    def _answer(self, request, params):
        caller, _, region, service = request.headers["Authorization"].partition("=")[2].split("/")[:4]
        account, backend = self.account, ec2_backends[DEFAULT_ACCOUNT_ID][region]
        if caller == RIG_ACCESS_KEY:
            return self._carry_out(request, params, backend, nullcontext())
        account.calls.append(dict(params))
        if account.config["policy"]:
            self._authorize(service, params)
        self._inject(request, {**params, "Region": region}, after=False)
        token = params["Action"] == "RunInstances" and params.get("ClientToken")
        if token in account.answers:
            earlier, response = account.answers[token]
            if earlier != params:
                raise Refusal("IdempotentParameterMismatch")
        else:
            response = self._carry_out(request, params, backend, self._new_instances_hidden(backend))
            if token and response.status_code == 200:
                account.answers[token] = params, response
        self._inject(request, {**params, "Region": region}, after=True)
        return response

    def _authorize(self, service, params):
        """A denial only because a resource is gone or too new is no gap in the policy."""
        account = self.account
        if lacking := iam.missing_permission(service, params, account.tags_of):
            account.denied.append(lacking)
        statements = iam.STATEMENTS if account.config["policy"] is True else account.config["policy"]
        if lacking := lacking or iam.missing_permission(service, params, account.tags_seen_by_iam, statements):
            raise Refusal("UnauthorizedOperation", iam.denial(lacking), status=403)

    def _carry_out(self, request, params, backend, view):
        action, params, account = params["Action"], dict(params), self.account
        if params.get("DryRun") == "true":
            raise Refusal("DryRunOperation", status=412)
        if answer := getattr(missing_calls, action, None):
            content = answer(account, backend, params)
            return Response(json.dumps(content)) if "X-Amz-Target" in request.headers else xml("Response", content)
        getattr(strictness, action, lambda *_: None)(account, backend, params)
        known = set(backend.reservations)
        if action == "DescribeInstances" and params.get("NextToken"):
            view = self._earlier_pages_hidden(backend, params.pop("NextToken"), view)
        body = request.data if "X-Amz-Target" in request.headers else urlencode(params).encode()
        with view:
            environ = {**request.environ, "wsgi.input": io.BytesIO(body), "CONTENT_LENGTH": str(len(body))}
            response = Response.from_app(self._moto, environ, buffered=True)
        for name in backend.reservations.keys() - known:
            account.complete(backend.reservations[name], params)
            if not account.config["numbers_spot_batches"] and params.get("InstanceMarketOptions.MarketType") == "spot":
                response.data = re.sub(rb"(?<=<amiLaunchIndex>)\d+", b"0", response.data)
            # The public address comes later.
            response.data = re.sub(rb"<(ipAddress|association)>.*?</\1>", b"", response.data, flags=re.DOTALL)
        for group in backend.describe_security_groups():
            account.is_new(group.id)
        account.advance()
        return response

    def _inject(self, request, params, after):
        for fault in self.account.config["faults"]:
            wanted = {"Action": fault.get("action", params["Action"]), **fault.get("when", {})}
            if not wanted.items() <= params.items() or fault.get("after", False) != after or fault.get("times") == 0:
                continue
            fault["skip"] = fault.get("skip", 0) - 1
            if fault["skip"] >= 0:
                continue
            fault["times"] = fault.get("times", -1) - 1
            if fault.get("then_all"):
                self.account.config["faults"].append({"code": fault["code"]})
            if "signal" in fault:
                with suppress(ProcessLookupError):
                    os.kill(fault["pid"], fault["signal"])
                continue
            if fault.get("hang_up"):
                request.environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
            details = {name: fault[name] for name in ("message", "status") if name in fault}
            raise Refusal(fault.get("code", ""), **details)

    @contextmanager
    def _earlier_pages_hidden(self, backend, token, view):
        """moto looks for the token among the instances that still match, and crashes if its own no longer does."""
        everything, names = backend.reservations, list(backend.reservations)
        later = names[names.index(token) + 1 :] if token in names else names
        backend.reservations = {name: everything[name] for name in later}
        with view:
            yield
        backend.reservations = everything

    @contextmanager
    def _new_instances_hidden(self, backend):
        hidden = {
            name: backend.reservations.pop(name) for name in list(backend.reservations) if self.account.is_new(name)
        }
        yield
        backend.reservations.update(hidden)
