"""A real Kubernetes with one machine, inside the closed network of isolation.py. As a program, it runs a command."""

import hashlib
import io
import itertools
import json
import os
import secrets
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from tests.rigs.isolation import MARK, isolate

PARTS = Path(sys.prefix, "kubernetes")
ROLE = Path(__file__).parents[2] / "docs/kubernetes-role.yaml"
NODE_ADDRESS, API_ADDRESS, POD_NETWORK = "10.99.0.1", "10.96.0.1", "10.88.0.0/24"
GPUS = {"nvidia.com/gpu": "2", "amd.com/gpu": "1", "k8s.amazonaws.com/vgpu": "10"}
"""Only numbers, which the scheduler honours."""
BUSYBOX, HOSTED = "localhost/busybox:1", "localhost/hosted:1"
"""The first runs as root. The second runs as a user without a home, and is empty but for the HOSTED_VOLUMES."""
HOSTED_VOLUMES = [
    f"host:{path}:{path}:ro" for path in dict.fromkeys(["/usr", "/etc/alternatives", sys.base_prefix, sys.prefix])
]
SAFETY = ("AWS_EC2_METADATA_DISABLED", "NO_GCE_CHECK", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_ENDPOINT_URL")


def why_unavailable():
    if os.environ.get(MARK) != "namespaces":
        return "Kubernetes needs root and iproute2"
    if not Path("/sys/fs/cgroup/memory").is_dir():
        return "the tests' Kubernetes needs cgroup v1"
    if not (PARTS / "complete").exists():
        return "Kubernetes is not installed; `scripts/test --all` does that, with micromamba"
    return None


class Kubernetes:
    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="k8s-", dir="/tmp"))  # Short, for the paths of sockets.
        self.admin = self.folder / "admin.json"
        self._namespaces = itertools.count(1)
        self._write_files()
        self._cgroups = list(_new_cgroups(self.folder.name))
        folders = [PARTS / "conda/bin", PARTS / "debian/usr/bin", PARTS / "debian/usr/sbin", "/usr/sbin", "/usr/bin"]
        env = {"PATH": ":".join(map(str, folders)), "HOME": self.folder, "KUBECONFIG": self.admin}
        join = 'while [ "$1" != unshare ]; do echo $$ >"$1/cgroup.procs"; shift; done; exec "$@"'
        unshare = ["unshare", "--pid", "--uts", "--ipc", "--cgroup", "--fork", "--kill-child", "--mount-proc"]
        self._process = subprocess.Popen(
            ["sh", "-ec", join, "sh", *self._cgroups, *unshare, "bash", Path(__file__).with_name("kubernetes_node.sh")],
            cwd=self.folder,
            env={**env, "NODE_ADDRESS": NODE_ADDRESS, "API_ADDRESS": API_ADDRESS},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        if not self._process.stdout.readline():
            logs = "\n".join(f"{log.name}: {log.read_text()[-1500:]}" for log in self.folder.glob("*.log"))
            self.__exit__()
            raise RuntimeError(f"Kubernetes did not start.\n{logs}")
        return self

    def __exit__(self, *_):
        self._process.communicate()
        deadline = time.monotonic() + 20
        while (left := [cgroup for cgroup in self._cgroups if cgroup.exists()]) and time.monotonic() < deadline:
            for folder, *_ in (found for cgroup in left for found in os.walk(cgroup, topdown=False)):
                with suppress(OSError):
                    Path(folder).rmdir()
            time.sleep(0.05)
        shutil.rmtree(self.folder, ignore_errors=True)

    def kubectl(self, *words, stdin=None, check=True):
        """Run kubectl as the administrator."""
        command = [PARTS / "conda/bin/kubectl", f"--kubeconfig={self.admin}", f"--cache-dir={self.folder}", *words]
        done = subprocess.run(command, input=stdin, capture_output=True, text=True)
        assert not (check and done.returncode), done.stderr
        return done.stdout

    def new_namespace(self):
        """Return its name, and the variables that lead a launcher there with no more than the shipped Role."""
        name = f"team-{next(self._namespaces)}"
        objects = [
            {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}},
            {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "launcher"}},
            {
                "apiVersion": "rbac.authorization.k8s.io/v1",
                "kind": "RoleBinding",
                "metadata": {"name": "launcher"},
                "subjects": [{"kind": "User", "name": "user"}, {"kind": "ServiceAccount", "name": "launcher"}],
                "roleRef": {"kind": "Role", "name": "launcher"},
            },
        ]
        documents = "\n---\n".join([*map(json.dumps, objects), ROLE.read_text()])
        self.kubectl("create", f"--namespace={name}", "--validate=false", "--filename=-", stdin=f"---\n{documents}")
        self.kubectl("wait", f"--namespace={name}", "--for=create", "serviceaccount/default")
        config = self._write_kubeconfig(name, "user", name)
        return name, {"KUBECONFIG": str(config), "LAUNCHER_PROVIDER": "kubernetes"}

    def _write_kubeconfig(self, name, user, namespace):
        cluster = {"server": "https://127.0.0.1:443", "certificate-authority": f"{self.folder}/certificate.pem"}
        config = {
            "clusters": [{"name": "tests", "cluster": cluster}],
            "users": [{"name": user, "user": {"token": self._tokens[user]}}],
            "contexts": [{"name": "tests", "context": {"cluster": "tests", "user": user, "namespace": namespace}}],
            "current-context": "tests",
        }
        (path := self.folder / f"{name}.json").write_text(json.dumps({"apiVersion": "v1", "kind": "Config", **config}))
        return path

    def _write_files(self):
        folder, self._tokens = self.folder, {name: secrets.token_hex(16) for name in ("admin", "user")}
        self._write_kubeconfig("admin", "admin", "default")
        routes = [{"dst": f"{address}/32"} for address in (NODE_ADDRESS, API_ADDRESS)]
        addresses = {"type": "host-local", "ranges": [[{"subnet": POD_NETWORK}]], "routes": routes}
        bridge = {"type": "bridge", "bridge": "pods", "isGateway": True, "ipam": addresses}
        kubelet = {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "address": NODE_ADDRESS,
            "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
            "authorization": {"mode": "AlwaysAllow"},
            "clusterDNS": [NODE_ADDRESS],
            "clusterDomain": "cluster.local",
            "resolvConf": "",
            "failCgroupV1": False,
            "failSwapOn": False,
            "makeIPTablesUtilChains": False,
            "oomScoreAdj": 0,
            "volumePluginDir": f"{folder}/flex",
            "imageGCHighThresholdPercent": 100,  # An image that was removed could never be pulled.
            "evictionHard": {"memory.available": "100Mi"},
            "nodeStatusUpdateFrequency": "2s",
        }
        unused = [f"io.containerd.snapshotter.v1.{plugin}" for plugin in ("aufs", "btrfs", "devmapper", "zfs")]
        texts = {
            "tokens.csv": f"{self._tokens['admin']},admin,1,system:masters\n{self._tokens['user']},user,2\n",
            "cni/pods.conflist": json.dumps({"cniVersion": "1.0.0", "name": "pods", "plugins": [bridge]}),
            "kubelet.json": json.dumps(kubelet),
            "capacity.json": json.dumps({"status": {"capacity": GPUS}}),
            "Corefile": f"""
                cluster.local {{
                    bind {NODE_ADDRESS}
                    kubernetes {{
                        kubeconfig {self.admin} tests
                    }}
                }}
            """,
            "containerd.toml": f"""
                version = 2
                root = "{folder}/containerd"
                disabled_plugins = {json.dumps(["io.containerd.internal.v1.opt", *unused])}
                [plugins."io.containerd.grpc.v1.cri"]
                sandbox_image = "{BUSYBOX}"
                restrict_oom_score_adj = true
                disable_apparmor = true
                cni = {{bin_dir = "{PARTS}/debian/usr/lib/cni", conf_dir = "{folder}/cni"}}
            """,
        }
        (folder / "cni").mkdir()
        for name, text in texts.items():
            (folder / name).write_text(text)
        busybox = PARTS / "debian/bin/busybox"
        applets = {f"bin/{name}": "busybox" for name in subprocess.check_output([busybox, "--list"], text=True).split()}
        safety = [f"{name}={os.environ[name]}" for name in SAFETY]
        config = {"Cmd": ["sleep", "2147483647"], "Env": ["PATH=/bin", *safety]}
        _write_image(folder / "busybox.tar", BUSYBOX, {**applets, "bin/busybox": busybox.read_bytes()}, config)
        links = {name: f"usr/{name}" for name in ("bin", "lib", "lib64")}
        lean = [f"{name}=1" for name in os.environ.keys() & {"RIG_LEAN_IMPORTS"}]
        config = {"User": "4321:0", "Env": [f"PATH={sys.prefix}/bin:/usr/bin", *safety, *lean]}
        _write_image(folder / "hosted.tar", HOSTED, links, config)


def _new_cgroups(name):
    """Yield cgroups below this process's own, so that the cluster's pods count as part of the tests."""
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, own = line.split(":", 2)
        if controllers:
            (folder := Path("/sys/fs/cgroup", controllers.removeprefix("name="), own.lstrip("/"), name)).mkdir()
            if controllers == "cpuset":
                for file in ("cpuset.cpus", "cpuset.mems"):
                    (folder / file).write_text((folder.parent / file).read_text())
            yield folder


def _tar(members):
    """Return an archive in which bytes are a program, text is a link's target, and None is a folder for everyone."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.mode = 0o755
            if content is None:
                member.type, member.mode = tarfile.DIRTYPE, 0o1777
            elif isinstance(content, str):
                member.type, member.linkname = tarfile.SYMTYPE, content
            else:
                member.size = len(content)
            archive.addfile(member, io.BytesIO(content) if member.size else None)
    return packed.getvalue()


def _write_image(path, name, members, config):
    layer = _tar({"tmp": None, **members})
    layers = {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]}
    documents = {
        "config.json": {"architecture": "amd64", "os": "linux", "config": config, "rootfs": layers},
        "manifest.json": [{"Config": "config.json", "RepoTags": [name], "Layers": ["layer.tar"]}],
    }
    path.write_bytes(
        _tar({"layer.tar": layer, **{key: json.dumps(value).encode() for key, value in documents.items()}})
    )


def main():
    isolate()
    if reason := why_unavailable():
        sys.exit(f"Cannot start: {reason}.")
    with Kubernetes() as cluster, tempfile.TemporaryDirectory() as home:
        _, variables = cluster.new_namespace()
        settings = Path(home, "settings.yaml")
        settings.write_text(json.dumps({"image": HOSTED, "volume": HOSTED_VOLUMES, "workload": "cnn"}))
        variables.update(LAUNCHER_CONFIG=str(settings), LAUNCHER_HOME=home, ADMIN_KUBECONFIG=str(cluster.admin))
        print(*(f"  {name}={value}" for name, value in variables.items()), sep="\n", file=sys.stderr)
        path = f"{os.environ['PATH']}:{PARTS}/conda/bin"
        return subprocess.call(sys.argv[1:], env={**os.environ, **variables, "PATH": path})


if __name__ == "__main__":
    sys.exit(main())
