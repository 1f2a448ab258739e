# shellcheck shell=sh disable=SC2317,SC2329
# A pod's first process, which lives until the pod is idle: sh -c "$(cat pod.sh)" FILE SWITCH IDLE_SECONDS DEADLINE pod
# SWITCH is the text of ami/idle_switch.sh, which writes beside FILE. These functions replace a machine's commands.
switch=$1
shift

getent() { echo ":::::$HOME:"; }
logger() { echo "Idle switch: $3"; }

# The files go with the container, so the last job's output is left where `kubectl logs` finds it.
shutdown() {
  folder=$HOME/.launcher-node/v1/$POD_NAME
  for log in "$folder/jobs/$(cat "$folder/current")"/attempt-*/*/*/log; do
    case $log in */telemetry_*/*/log) ;; *) [ ! -f "$log" ] || { echo "== ${log#"$folder/jobs/"}" && cat "$log"; } ;; esac
  done 2>/dev/null
  exit 0
}

# The Job replaces a pod that ends with an error, and no other.
trap 'exit 143' TERM
set -- "$POD_NAME" "$@"
eval "$switch" &
wait $!
