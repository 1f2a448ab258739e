# shellcheck shell=sh
# Runs a user's shell command: run_command.sh NODE_ADDRESS COMMAND
set -u

# `python` is the job's Python, also where the system calls it python3, and that Python's own programs come next.
if LAUNCHER_TASK_PYTHON=$(command -v "$LAUNCHER_TASK_PYTHON"); then
  case $LAUNCHER_TASK_PYTHON in /*) ;; *) LAUNCHER_TASK_PYTHON=$PWD/$LAUNCHER_TASK_PYTHON ;; esac
  case :$PATH: in *:"${LAUNCHER_TASK_PYTHON%/*}":*) ;; *) PATH=${LAUNCHER_TASK_PYTHON%/*}:$PATH ;; esac
  shims=${0%/*}/bin
  if [ "$(command -v python)" != "$LAUNCHER_TASK_PYTHON" ] && mkdir -p "$shims"; then
    # shellcheck disable=SC2016
    printf '#!/bin/sh\nexec "$LAUNCHER_TASK_PYTHON" "$@"\n' >"$shims/$$"
    chmod 755 "$shims/$$" && mv -f "$shims/$$" "$shims/python" && PATH=$shims:$PATH
  fi
fi

# PyTorch's gloo goes by the host's name, which on many machines leads to loopback.
interface=$(PATH=$PATH:/usr/sbin:/sbin exec ip -o -4 address show to "$1" 2>/dev/null)
interface=${interface#* }
[ -z "$interface" ] || export GLOO_SOCKET_IFNAME="${GLOO_SOCKET_IFNAME:-${interface%%[ @]*}}"

if [ -n "${LAUNCHER_GPU_LIMIT:-}" ]; then
  CUDA_VISIBLE_DEVICES=$(echo "${CUDA_VISIBLE_DEVICES-$(seq -s, 0 "$LAUNCHER_GPU_LIMIT")}" | cut -d, -f "1-$LAUNCHER_GPU_LIMIT")
  export CUDA_VISIBLE_DEVICES
fi

export PYTHONUNBUFFERED="${PYTHONUNBUFFERED-1}"
exec "$(command -v bash || echo sh)" -c "$2"
