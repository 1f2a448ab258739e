# shellcheck shell=bash
# Sourced after venv.sh. `install_kubernetes` unpacks the parts of the tests' cluster into .venv, where it may.

install_kubernetes() {
  # shellcheck disable=SC2154
  parts=$venv/kubernetes
  [ ! -f "$parts/complete" ] && [ "$(id -u)" -eq 0 ] && command -v apt-get >/dev/null || return 0
  if ! command -v micromamba >/dev/null; then
    echo "The tests on Kubernetes get it from conda-forge, with micromamba. Install that to run them." >&2
    return
  fi
  echo "Getting Kubernetes and containerd. They are only unpacked into .venv, so no daemon starts." >&2
  rm -rf "$parts" && mkdir -p "$parts"
  unpack_kubernetes >"$venv/kubernetes.log" 2>&1 || echo "That failed. See $venv/kubernetes.log" >&2
}

unpack_kubernetes() (
  cd "$parts" &&
    micromamba create -y -q -p ./conda -c conda-forge kubernetes-{server,node,client}=1.34 etcd coredns &&
    apt-get update -qq && apt-get download containerd runc containernetworking-plugins busybox-static &&
    for package in ./*.deb; do dpkg -x "$package" debian && rm "$package" || exit; done &&
    touch complete
)
