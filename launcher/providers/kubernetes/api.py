"""Every call to the API server: repeated while the trouble may pass, and failing in words that say what to do.

The official client brings the configuration, the credentials and both transports. Its typed classes are left out,
because they take over a second to import.
"""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import tenacity

from launcher.concurrency import in_parallel, retrying
from launcher.errors import CloudError, SettingsError, import_extra
from launcher.providers.base import NotSetUp
from launcher.providers.kubernetes.manifests import GROUPS, Object
from launcher.providers.kubernetes.settings import KubernetesSettings

IN_CLUSTER = "in-cluster"
OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
OFFLINE_SECONDS, ANSWER_SECONDS = 10, 30
MOST_CONNECTIONS = 32
VERBS = {"GET": "list", "POST": "create", "PATCH": "patch", "DELETE": "delete"}
ROLE_ADVICE = "Ask for the Role in docs/kubernetes-role.yaml, or choose another --namespace or --context."


class ApiError(CloudError):
    status = 0
    """0 if there was no answer."""

    @property
    def is_transient(self) -> bool:
        return self.status in (0, HTTPStatus.TOO_MANY_REQUESTS) or self.status >= HTTPStatus.INTERNAL_SERVER_ERROR


class Api:
    def __init__(self, settings: KubernetesSettings) -> None:
        self._client = import_extra("kubernetes", "--provider=kubernetes")
        from kubernetes.client.rest import RESTClientObject

        self._configuration = self._client.client.Configuration()
        named = settings.kubeconfig or os.environ.get("KUBECONFIG")
        paths = [Path(each).expanduser().absolute() for each in (named or "~/.kube/config").split(os.pathsep) if each]
        self.kubeconfig = os.pathsep.join(map(str, paths)) if named else None
        self.context, namespace = self._load(paths, settings.context)
        self.namespace = settings.namespace or namespace
        self._configuration.connection_pool_maxsize = MOST_CONNECTIONS
        self._pool = RESTClientObject(self._configuration).pool_manager

    def find(self, resource: str, **query: str) -> list[Object]:
        return list(self.call("GET", resource, query=query)["items"] or [])

    def create(self, resource: str, body: Object, **query: str) -> Object | None:
        """Return the new object, or None if it exists."""
        try:
            return self.call("POST", resource, body=body, query=query)
        except ApiError as error:
            if error.status != HTTPStatus.CONFLICT:
                raise
        return None

    def remove(self, resource: str, name: str) -> None:
        """Unless it has gone."""
        try:
            self.call("DELETE", resource, name, body={"propagationPolicy": "Background"})
        except ApiError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise

    def allows(self, verb: str, resource: str) -> bool:
        kind, _, part = resource.partition("/")
        group = GROUPS[kind].rpartition("/")[0]
        wanted = {"namespace": self.namespace, "verb": verb, "group": group, "resource": kind, "subresource": part}
        review = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
        answer = self._send("POST", review, {"spec": {"resourceAttributes": wanted}}, "check the permissions")
        return bool(answer["status"]["allowed"])

    def call(
        self, method: str, resource: str, name: str = "", *, body: Any = None, query: Mapping[str, str] | None = None
    ) -> Object:
        path = f"{self._path(resource, name)}?{urlencode(query or {})}"
        return self._send(method, path, body, f"{VERBS[method]} {resource}")

    def open_exec(self, pod: str, query: list[tuple[str, str]], protocol: str) -> Any:
        """A WebSocket."""
        import websocket
        from kubernetes.stream.ws_client import create_websocket

        url = f"ws{self._configuration.host.removeprefix('http')}{self._path('pods', pod)}/exec?{urlencode(query)}"
        try:
            connect = partial(create_websocket, self._configuration, url)  # It has no time limit of its own.
            return in_parallel(
                connect, [{**self._login(), "sec-websocket-protocol": protocol}], timeout=ANSWER_SECONDS
            )[0]
        except websocket.WebSocketBadStatusException as error:
            raise self._refusal("run commands in pods", error.status_code, error.resp_body or b"") from error
        except (OSError, websocket.WebSocketException) as error:
            raise self._silence(error) from error

    def _load(self, paths: list[Path], wanted: str | None) -> tuple[str, str]:
        """Returns the context and its namespace."""
        config, has_file = self._client.config, any(path.is_file() for path in paths)
        is_inside = "KUBERNETES_SERVICE_HOST" in os.environ and wanted in (None, IN_CLUSTER) and not self.kubeconfig
        files = os.pathsep.join(map(str, paths))
        if not (has_file or is_inside):
            raise NotSetUp(f"There is no kubeconfig at {files}. Name yours with --kubeconfig or KUBECONFIG.")
        try:
            if not has_file:
                config.load_incluster_config(client_configuration=self._configuration)
                return IN_CLUSTER, OWN_NAMESPACE.read_text().strip()
            if not (merged := config.kube_config.KubeConfigMerger(files).config):
                raise ValueError("it is empty")
            loader = config.kube_config.KubeConfigLoader(merged, wanted, config_base_path=None)
            loader.load_and_set(self._configuration)
            return loader.current_context["name"], loader.current_context["context"].get("namespace") or "default"
        except Exception as error:  # It passes on whatever a parser raises.
            raise SettingsError(f"Cannot use {files}: {error}\nCheck --kubeconfig and --context.") from error

    def _path(self, resource: str, name: str) -> str:
        root = "apis" if "/" in GROUPS[resource] else "api"
        return f"/{root}/{GROUPS[resource]}/namespaces/{self.namespace}/{resource}/{name}".rstrip("/")

    def _login(self) -> dict[str, str]:
        """Asked for each time, because a token may have to be renewed."""
        return {each["key"]: each["value"] for each in self._configuration.auth_settings().values() if each["value"]}

    def _send(self, method: str, path: str, body: Any, doing: str) -> Object:
        import urllib3

        kind = "merge-patch+json" if method == "PATCH" else "json"

        def send() -> Object:
            try:
                answer = self._pool.request(
                    method,
                    self._configuration.host + path,
                    body=None if body is None else json.dumps(body).encode(),
                    headers={**self._login(), "Content-Type": f"application/{kind}"},
                    timeout=urllib3.Timeout(connect=5, read=ANSWER_SECONDS),
                    retries=False,
                )
            except urllib3.exceptions.HTTPError as error:
                raise self._silence(error) from error
            with suppress(ValueError):
                if answer.status < HTTPStatus.MULTIPLE_CHOICES:
                    return dict(json.loads(answer.data))
            raise self._refusal(doing, answer.status, answer.data)

        passes = tenacity.retry_if_exception(lambda error: isinstance(error, ApiError) and error.is_transient)
        return dict(retrying(OFFLINE_SECONDS, None, longest_pause=2, retry=passes)(send))

    def _silence(self, error: Exception) -> ApiError:
        cause = error.__cause__ or error
        return ApiError(
            f"Cannot reach {self._configuration.host}: {str(cause) or 'no answer'}\nCheck the network and --context."
        )

    def _refusal(self, doing: str, status: int, body: bytes) -> ApiError:
        reason = body.decode(errors="replace").strip()[:400]
        with suppress(ValueError, KeyError, TypeError):
            reason = json.loads(body)["message"]
        # The client only logs that a credential plug-in has failed, and goes on without a login.
        log_in = f"The context {self.context} gave no valid login. Renew it, or mend its credential plug-in."
        advice: dict[int, str] = {
            HTTPStatus.UNAUTHORIZED: log_in,
            HTTPStatus.FORBIDDEN: log_in if "system:anonymous" in reason else ROLE_ADVICE * (" cannot " in reason),
            HTTPStatus.NOT_FOUND: "Check --namespace." if reason.startswith("namespaces") else "",
        }
        error = ApiError(f"Could not {doing} in {self.namespace}: {reason or status}\n{advice.get(status, '')}".strip())
        error.status = status
        return error
