# shellcheck shell=sh disable=SC2154
# Sourced by the node probe, which sets job_python.

# FOLDER [gpus]: sets `described` to the line of hardware.py in that job folder. A wrapper of Python may print others.
describe_anew() {
  described=$({ "$job_python" -I -S "$1/hardware.py" "${2:-}" || python3 -I -S "$1/hardware.py" "${2:-}"; } 2>/dev/null)
  case $described in *"{'python': "*) ;; *) described='' && return ;; esac
  described="{'python': ${described##*"{'python': "}"
  described=${described%%"
"*}
}

# FOLDER: the same, from the node's memory of this `boot`.
describe_once() {
  while read -r name cores && [ "$name" != Cpus_allowed_list: ]; do :; done </proc/self/status
  memory=$1/../../hardware state="$boot $cores $job_python $PATH"
  # The Python that answered must still be there, because the sidecars will be started with it.
  if ! { { read -r known && read -r python && read -r described; } <"$memory"; } 2>/dev/null ||
    [ "$known" != "$state" ] || [ ! -x "$python" ]; then
    describe_anew "$1"
    python=${described#*: \'}
    { printf '%s\n' "$state" "${python%%\'*}" "$described" >"$memory"; } 2>/dev/null
  fi
}

# FOLDER [gpus]: prints the description. GPUs can fail at any time, so a job that uses them always has them listed.
describe_hardware() {
  if [ -z "${2:-}" ] && { read -r boot </proc/sys/kernel/random/boot_id; } 2>/dev/null; then
    describe_once "$1"
  else
    describe_anew "$@"
  fi
  printf 'launcher-hardware %s\n' "$described"
}
