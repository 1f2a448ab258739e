# shellcheck shell=bash
# Sourced by the scripts that need the simulated EC2. `install_sshd` gets its system packages where it may.

install_sshd() {
  PATH=$PATH:/usr/sbin:/sbin
  if command -v sshd >/dev/null && command -v ssh-agent >/dev/null && command -v ip >/dev/null; then return; fi
  command -v apt-get >/dev/null || return 0
  if [ "$(id -u)" -ne 0 ]; then
    echo "The simulated EC2 needs system packages: sudo apt-get install openssh-server iproute2" >&2
    return
  fi
  echo "Installing iproute2 and OpenSSH. Its server is only unpacked into .venv, so no daemon starts." >&2
  # shellcheck disable=SC2154
  unpacked=$venv/openssh
  export PATH=$PATH:$unpacked/usr/sbin
  (
    set -e
    export DEBIAN_FRONTEND=noninteractive
    apt-get update -qq
    apt-get install -y -qq --no-install-recommends iproute2 openssh-client libwrap0
    mkdir -p "$unpacked" && cd "$unpacked"
    apt-get download -qq openssh-server
    dpkg -x openssh-server*.deb .
  ) >"$venv/apt.log" 2>&1 || echo "That failed; see $venv/apt.log" >&2
}
