#!/usr/bin/env bash
# Makes an Ubuntu machine ready for PyTorch jobs: ~/launcher-env. Run it as the login user; it is safe to repeat. Its
# options are the variables below. It is apart from setup.sh, because a change to that makes a new recipe.
set -euo pipefail

: "${ACCELERATOR:=cpu}" # Or nvidia, on a machine that has the driver.
: "${CHECK_DEVICE:=cpu}"
: "${CONSTRAINTS:=$(cat "$(dirname "$0")/constraints_torch.txt")}"
: "${EXTRA_SCRIPT:=}"

LOCK_SECONDS=900
CPU_WHEELS=https://download.pytorch.org/whl/cpu
environment=$HOME/launcher-env
# Not a virtualenv's own interpreter: that may be the one to be replaced.
python=$(python3 -c 'import sys; print(sys.base_prefix)')/bin/python3

step() { printf '== %s\n' "$1"; }

fail() {
  echo "setup_torch.sh: $1" >&2
  exit 1
}

# The updates that run after a boot hold apt's locks, and apt itself can wait for only one of them.
apt_get() {
  local deadline=$((SECONDS + LOCK_SECONDS)) said
  until said=$(sudo -n env DEBIAN_FRONTEND=noninteractive LC_ALL=C apt-get -q -y "$@" 2>&1); do
    if ! grep -qE 'Could not get lock|Unable to lock' <<<"$said" || ((SECONDS > deadline)); then
      fail "apt-get $* failed: $said"
    fi
    echo "Waiting for the apt lock"
    sleep 3
  done
}

# torch.compile needs a compiler and Python's headers.
install_tools() {
  local include
  include=$("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))')
  "$python" -c 'import ensurepip' 2>/dev/null && command -v g++ >/dev/null && [ -f "$include/Python.h" ] && return
  step "Installing g++, python3-dev and python3-venv"
  ! command -v cloud-init >/dev/null || timeout "$LOCK_SECONDS" cloud-init status --wait >/dev/null || :
  apt_get update
  apt_get install g++ python3-dev python3-venv
}

make_environment() {
  local constraints=$CONSTRAINTS wanted
  if "$python" -c 'import sys; sys.exit(sys.version_info >= (3, 11))'; then
    constraints=$(grep -E '^(torch|transformers)==' <<<"$CONSTRAINTS")
  fi
  wanted="torch for $ACCELERATOR"$'\n'$constraints
  [ "$(cat "$environment/made-from" 2>/dev/null)" != "$wanted" ] || return 0
  step "Installing PyTorch and Transformers"
  "$python" -m venv --clear "$environment"
  echo "$constraints" >"$environment/constraints.txt"
  # PyPI's build brings gigabytes of CUDA. It is still the one that pip takes if it cannot reach PyTorch's own index.
  [ "$ACCELERATOR" = nvidia ] || pip_install --no-deps --retries=1 --timeout=15 --extra-index-url="$CPU_WHEELS" torch
  pip_install torch transformers boto3
  printf %s "$wanted" >"$environment/made-from"
}

pip_install() {
  # NOT IN THE RECIPE: uv installs the same packages sooner. For a single one, getting it does not pay.
  : "${UV_INSTALL:=$(cat "$(dirname "$0")/uv_install.py")}"
  if [ "$1" != --no-deps ]; then
    "$environment/bin/python" -I -c "$UV_INSTALL" --constraint "$environment/constraints.txt" "$@" && return
  fi
  # END
  "$environment/bin/python" -m pip install --disable-pip-version-check --no-cache-dir --progress-bar=off \
    --constraint "$environment/constraints.txt" "$@"
}

train_briefly() {
  step "Training briefly on the $CHECK_DEVICE"
  timeout 600 python - "${CHECK_DEVICE/gpu/cuda}" <<'PYTHON'
import sys, torch, transformers

config = transformers.ResNetConfig(hidden_sizes=[32], depths=[1])
with torch.device(sys.argv[1]):
    model = transformers.ResNetForImageClassification(config)
    model(torch.rand(2, 3, 32, 32), labels=torch.tensor([0, 1])).loss.backward()
PYTHON
}

install_tools
make_environment
# shellcheck disable=SC1091
. "$environment/bin/activate"
if [ -n "$EXTRA_SCRIPT" ]; then
  step "Running the extra script"
  (cd && bash -ec "$EXTRA_SCRIPT") || fail "the extra script failed."
fi
train_briefly || fail "the training step failed. On a GPU, the base image needs a driver that fits this PyTorch."
step "Ready"
