# shellcheck shell=sh
# Runs payload/dump_stacks.py with any Python 3 that the node has: dump_stacks.sh JOB_FOLDER ARGUMENT...
job=$1
shift

fail() { echo "$1" >&2 && exit 1; }

[ -r /proc/self/stat ] || fail "stacks are taken only on Linux, because py-spy needs root on $(uname -s)"
[ -f "$job/dump_stacks.py" ] || fail "the job was launched by a release that takes no stacks"

try_python() { "$1" -I -S -c 'f""' 2>/dev/null && python=$1; }

# One that only the job's environment has is found through the job's processes.
if ! try_python python3; then
  # shellcheck disable=SC2013
  for path in $(grep -lsF "/${job##*/}/attempt-" /proc/[0-9]*/environ); do
    program=$(readlink "${path%/*}/exe")
    case ${program##*/} in python*) if try_python "$program"; then break; fi ;; esac
  done
fi
[ -n "${python:-}" ] || fail "its node has no Python 3.6 or later, outside of containers"
exec "$python" -I -S "$job/dump_stacks.py" "$@"
