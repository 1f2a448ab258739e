#!/usr/bin/env bash
# Makes an Ubuntu machine ready for jobs: ~/launcher-env and ~/git0/benchmarks. Run it as the login user; it is safe to
# repeat. Its options are the variables below.
set -euo pipefail

: "${ACCELERATOR:=cpu}" # Or nvidia, on a machine that has the driver.
: "${CHECK_DEVICE:=cpu}"
: "${CONSTRAINTS:=$(cat "$(dirname "$0")/constraints.txt")}"
pinned_tensorflow=$(sed -n 's/^tensorflow==//p' <<<"$CONSTRAINTS")
: "${TENSORFLOW_VERSION:=$pinned_tensorflow}"
: "${BENCHMARKS_REPO:=https://github.com/tensorflow/benchmarks.git}"
: "${BENCHMARKS_COMMIT:=8fb79079265933ad39bea628b777af662f5bf15d}"
: "${EXTRA_SCRIPT:=}"

LOCK_SECONDS=900
environment=$HOME/launcher-env
checkout=$HOME/git0/benchmarks
# Not a virtualenv's own interpreter: that may be the one to be replaced.
python=$(python3 -c 'import sys; print(sys.base_prefix)')/bin/python3

step() { printf '== %s\n' "$1"; }

fail() {
  echo "setup.sh: $1" >&2
  exit 1
}

wait_for_boot() {
  command -v cloud-init >/dev/null || return 0
  step "Waiting for cloud-init"
  # Its exit code tells of warnings and of other people's scripts. What matters here is checked below.
  timeout "$LOCK_SECONDS" cloud-init status --wait >/dev/null || :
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

install_tools() {
  "$python" -c 'import ensurepip' 2>/dev/null && git --version >/dev/null 2>&1 && return
  step "Installing git and python3-venv"
  apt_get update
  apt_get install git python3-venv
}

make_environment() {
  local tensorflow=tensorflow constraints='' wanted
  [ "$(uname -m)" != x86_64 ] || tensorflow='tensorflow-cpu'
  [ "$ACCELERATOR" != nvidia ] || tensorflow='tensorflow[and-cuda]'
  if [ "$TENSORFLOW_VERSION" = "$pinned_tensorflow" ] && "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    constraints=$CONSTRAINTS
  fi
  wanted="$tensorflow==$TENSORFLOW_VERSION"$'\n'$constraints
  [ "$(cat "$environment/made-from" 2>/dev/null; echo .)" != "$wanted." ] || return 0
  step "Installing $tensorflow $TENSORFLOW_VERSION"
  "$python" -m venv --clear "$environment"
  echo "$constraints" >"$environment/constraints.txt"
  pip_install "$tensorflow==$TENSORFLOW_VERSION" boto3 pillow
  # tf_cnn_benchmarks needs Keras 2, whose declared dependency would install a second TensorFlow.
  pip_install --no-deps "tf-keras==$(cut -d. -f1,2 <<<"$TENSORFLOW_VERSION").*"
  # TensorFlow does not always find the CUDA libraries that it came with. LD_LIBRARY_PATH would mislead other programs.
  for library in "$environment"/lib/python*/site-packages/nvidia/*/lib/*.so*; do
    [ ! -f "$library" ] || ln -sf "$library" "${library%/nvidia/*}/tensorflow/"
  done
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

check_out() (
  mkdir -p "$checkout" && cd "$checkout"
  [ -d .git ] || git -c init.defaultBranch=master init -q
  [ "$(git rev-parse -q --verify HEAD)" != "$BENCHMARKS_COMMIT" ] || return 0
  step "Checking out $BENCHMARKS_COMMIT"
  GIT_TERMINAL_PROMPT=0 git fetch -q --force --tags -- "$BENCHMARKS_REPO" '+refs/heads/*:refs/remotes/origin/*' ||
    fail "cannot fetch the benchmarks. Check --benchmarks_repo, and that this machine can reach it."
  commit=$(git rev-parse -q --verify "origin/$BENCHMARKS_COMMIT^{commit}" ||
    git rev-parse -q --verify "$BENCHMARKS_COMMIT^{commit}") ||
    fail "the repository has no commit, tag or branch $BENCHMARKS_COMMIT. Check --benchmarks_commit."
  if head=$(git rev-parse -q --verify HEAD) && [ "$head" != "$commit" ]; then
    git -c user.name=setup.sh -c user.email=setup.sh stash -q # The launcher's patch, or someone's work.
  fi
  git checkout -q --detach "$commit"
)

train_briefly() {
  step "Training briefly on the $CHECK_DEVICE"
  export TF_USE_LEGACY_KERAS=1 NO_GCE_CHECK=true
  local flags=(--device=cpu --data_format=NHWC --local_parameter_device=cpu) said
  if [ "$CHECK_DEVICE" = gpu ]; then
    flags=(--device=gpu)
    # The benchmark would take the CPU without a word.
    python -c 'import sys, tensorflow as tf; sys.exit(not tf.config.list_physical_devices("GPU"))' ||
      fail "TensorFlow sees no GPU. The base image needs an NVIDIA driver that fits this TensorFlow."
  fi
  if ! said=$(timeout 600 python "$checkout/scripts/tf_cnn_benchmarks/tf_cnn_benchmarks.py" "${flags[@]}" \
    --model=lenet --num_warmup_batches=2 --num_batches=10 2>&1) || ! grep 'total images/sec' <<<"$said"; then
    echo "$said"
    fail "the training run failed. Check that the benchmarks' commit fits TensorFlow $TENSORFLOW_VERSION."
  fi
}

wait_for_boot
install_tools
make_environment
check_out
# shellcheck disable=SC1091
. "$environment/bin/activate"
if [ -n "$EXTRA_SCRIPT" ]; then
  step "Running the extra script"
  (cd && bash -ec "$EXTRA_SCRIPT") || fail "the extra script failed."
fi
train_briefly
step "Ready"
