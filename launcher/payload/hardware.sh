# shellcheck shell=sh disable=SC2154
# Sourced by the node probe, which sets job_python.

# FOLDER [gpus]: prints what hardware.py in that job folder says.
describe_anew() { "$job_python" -I -S "$1/hardware.py" "${2:-}" || python3 -I -S "$1/hardware.py" "${2:-}"; } 2>/dev/null

# FOLDER [gpus]: the same, from the node's memory of this boot. GPUs can fail at any time, so they are always listed.
describe_hardware() {
  if [ -n "${2:-}" ] || ! { read -r boot </proc/sys/kernel/random/boot_id; } 2>/dev/null; then
    printf 'launcher-hardware %s\n' "$(describe_anew "$@")"
    return
  fi
  while read -r name cores && [ "$name" != Cpus_allowed_list: ]; do :; done </proc/self/status
  memory=$1/../../hardware state="$boot $cores $job_python $PATH"
  # The Python that answered must still be there, because the sidecars will be started with it.
  if ! { { read -r known && read -r python && read -r described; } <"$memory"; } 2>/dev/null ||
    [ "$known" != "$state" ] || [ ! -x "$python" ]; then
    described=$(describe_anew "$1")
    python=${described#*: \'}
    { printf '%s\n' "$state" "${python%%\'*}" "$described" >"$memory"; } 2>/dev/null
  fi
  printf 'launcher-hardware %s\n' "$described"
}
