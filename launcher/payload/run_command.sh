# shellcheck shell=sh
# Runs a user's shell commands in turn, up to the first error: run_command.sh NODE_ADDRESS COMMAND...
set -u
address=$1
shift

# `python` is the job's Python, also where the system calls it python3, and that Python's own programs come next.
if LAUNCHER_TASK_PYTHON=$(command -v "$LAUNCHER_TASK_PYTHON"); then
  case $LAUNCHER_TASK_PYTHON in /*) ;; *) LAUNCHER_TASK_PYTHON=$PWD/$LAUNCHER_TASK_PYTHON ;; esac
  case :$PATH: in *:"${LAUNCHER_TASK_PYTHON%/*}":*) ;; *) PATH=${LAUNCHER_TASK_PYTHON%/*}:$PATH ;; esac
  shims=${0%/*}/bin
  found=$(command -v python)
  # shellcheck disable=SC3013
  if ! { [ "${found%/*}" = "${LAUNCHER_TASK_PYTHON%/*}" ] && [ "$found" -ef "$LAUNCHER_TASK_PYTHON" ]; } &&
    mkdir -p "$shims"; then
    # shellcheck disable=SC2016
    printf '#!/bin/sh\nexec "$LAUNCHER_TASK_PYTHON" "$@"\n' >"$shims/$$"
    chmod 755 "$shims/$$" && mv -f "$shims/$$" "$shims/python" && PATH=$shims:$PATH
  fi
fi

# COMMAND...: succeeds if a command, a script that it names or the Makefile asks whether PYTHONPATH is set.
has_default_path() (
  asks='[{]PYTHONPATH:?[-=]|PYTHONPATH *[?]=|-[zn] +"?[$][{]?PYTHONPATH'
  case $* in *PYTHONPATH*) printf '%s\n' "$*" | grep -E "$asks" >/dev/null && exit ;; esac
  IFS=" ;&|()\"'
"
  set -f
  # shellcheck disable=SC2048
  for word in $*; do
    case $word in make) word=Makefile ;; \~/*) word=${HOME:-}${word#?} ;; esac
    case $word in *.sh | *.bash | *.env | Makefile) [ -f "$word" ] && grep -qsE "$asks" -- "$word" && exit ;; esac
  done
  exit 1
)

# A command that sets PYTHONPATH would lose the hook that lets py-spy in, and one that gives it a default must find it
# unset. Their Pythons are given the hook as they start.
needs_shims=
case ${PYTHONPATH:-}:$* in "${0%/*}"/hook[/:]*PYTHONPATH=*) needs_shims=yes ;; esac
if [ "${PYTHONPATH:-}" = "${0%/*}/hook/." ] && has_default_path "$@"; then
  unset PYTHONPATH
  needs_shims=yes
fi
if [ "$needs_shims" ]; then
  shims=${0%/*}/hook/bin
  for name in python python3 torchrun accelerate deepspeed; do
    command -v "$name" >/dev/null || continue
    mkdir -p "$shims"
    cat >"$shims/$$" <<'END'
#!/bin/sh
case ${PYTHONPATH:-} in */hook | */hook[/:]*) ;; *) export PYTHONPATH="${0%/bin/*}${PYTHONPATH:+:$PYTHONPATH}" ;; esac
rest=:$PATH: shims=:${0%/*}:
case $rest in *"$shims"*) rest=${rest%%"$shims"*}:${rest#*"$shims"} && rest=${rest#:} && PATH=${rest%:} ;; esac
exec "${0##*/}" "$@"
END
    chmod 755 "$shims/$$" && mv -f "$shims/$$" "$shims/$name"
  done
  PATH=$shims:$PATH
fi

# PyTorch's gloo goes by the host's name, which on many machines leads to loopback. NCCL guesses from the
# interfaces' names, and hangs if the other nodes cannot reach its choice.
interface=$(PATH=$PATH:/usr/sbin:/sbin exec ip -o -4 address show to "$address" 2>/dev/null)
interface=${interface#* }
interface=${interface%%[ @]*}
interface=${interface:-${LAUNCHER_TASK_INTERFACE:-}} # A container is told, because few images have ip.
if [ -n "$interface" ]; then
  export GLOO_SOCKET_IFNAME="${GLOO_SOCKET_IFNAME:-$interface}"
  # The variable would override NCCL's own files. Without "=", eth1 would also match eth10.
  own_file=${NCCL_CONF_FILE:-${HOME:-}/.nccl.conf}
  { { [ -f "$own_file" ] || [ -f /etc/nccl.conf ]; } && grep -qs '^NCCL_SOCKET_IFNAME=' "$own_file" /etc/nccl.conf; } ||
    export NCCL_SOCKET_IFNAME="${NCCL_SOCKET_IFNAME-"=$interface"}"
fi

export PYTHONUNBUFFERED="${PYTHONUNBUFFERED-1}"

if [ -n "${LAUNCHER_HOSTFILE_TEXT:-}" ]; then
  IFS=,
  # shellcheck disable=SC2086
  printf '%s\n' $LAUNCHER_HOSTFILE_TEXT >"$LAUNCHER_HOSTFILE"
  unset IFS
  unset LAUNCHER_HOSTFILE_TEXT
fi
# shellcheck source=/dev/null
[ -z "${LAUNCHER_PEER_KEY:-}" ] || . "${0%/*}/peer_ssh.sh"

# These stop reading before their input ends, which fails the programs that write to them.
early_reader='head|grep[[:blank:]]([^|;&]*[[:blank:]])?(-[[:alpha:]]*[qm][[:alnum:]]*|--quiet|--max-count=[0-9]+)'

# COMMAND: becomes the shell that runs it.
become_shell() {
  if shell=$(command -v bash); then
    case $1 in *\|*head* | *\|*grep*) exec "$shell" "${0%/*}/closed_pipes.sh" "$early_reader" "$1" ;; esac
    exec "$shell" -e -o pipefail -c "$1"
  fi
  # Only bash tells which part of a pipe failed, and not every sh has pipefail.
  # shellcheck disable=SC3040
  if (set -o pipefail) 2>/dev/null && ! printf '%s\n' "$1" | grep -wE "$early_reader" >/dev/null; then
    exec sh -e -o pipefail -c "$1"
  fi
  exec sh -ec "$1"
}

while [ $# -gt 1 ]; do
  (become_shell "$1") || exit
  shift
done
become_shell "$1"
