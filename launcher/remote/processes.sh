# shellcheck shell=sh disable=SC2154,SC2034
# The part of job_folder.sh that finds and stops a job's processes. They are known in three ways:
# - by the token in their environment, which `env -i` and setproctitle wipe out;
# - as descendants. On Linux a subreaper above each task becomes the parent of orphans, so that they stay descendants;
# - by a mark that Linux passes on to every child, for when there is no subreaper or it has been killed.
GRACE_TENTHS=50

# PRCTL COMMAND...: runs the command, and lives until the last of its descendants has ended.
# shellcheck disable=SC2016
SUBREAPER='
  $PR_SET_CHILD_SUBREAPER = 36;
  syscall(shift() + 0, $PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0);
  $SIG{TERM} = sub {};
  fork or exec @ARGV;
  for $number (7, 9) { open(PIPE, ">&=$number") and close PIPE }
  1 while wait > 0;'

# Sets `prctl` to the number of that system call. Perl starts in a tenth of Python's time, and more images have it.
has_subreaper() {
  command -v perl >/dev/null || return 1
  { read -r machine </proc/sys/kernel/arch && machine="Linux $machine"; } 2>/dev/null || machine=$(uname -sm)
  case $machine in
    'Linux x86_64') prctl=157 ;;
    'Linux aarch64') prctl=167 ;;
    *) return 1 ;;
  esac
}

# JOB: sets `mark` to the job's number. It is kept as the limit on file locks, which Linux does not enforce.
find_mark() {
  if { read -r mark <"$root/jobs/$1/mark"; } 2>/dev/null; then return; fi
  # Not every BusyBox has cksum.
  mark=$(name=${root##*/}/$1 awk 'BEGIN {
    for (code = 32; code < 127; code++) codes[sprintf("%c", code)] = code
    name = ENVIRON["name"]
    for (at = 1; at <= length(name); at++) sum = (sum * 131 + codes[substr(name, at, 1)]) % 2000000011
    printf "%d", sum + 100000000
  }')
  { echo "$mark" >"$root/jobs/$1/mark"; } 2>/dev/null || :
}

# JOB: marks this shell and all that it starts. The shells differ in the limit's letter.
mark_processes() {
  find_mark "$1"
  # shellcheck disable=SC3045
  ulimit -S -x "$mark" || ulimit -S -w "$mark"
}

# PID: sets `identity`, which is empty if there is no such process. Ids are reused, so it has the boot and start time.
identify() {
  identity=
  if [ -r /proc/self/stat ]; then
    { read -r stat <"/proc/$1/stat"; } 2>/dev/null || return 0
    read -r boot </proc/sys/kernel/random/boot_id
    # shellcheck disable=SC2086
    set -- ${stat##*) }
    [ "$1" = Z ] || identity="$boot ${20}"
  else
    identity=$(TZ=UTC LC_ALL=C ps -o lstart= -p "$1" | awk '{ $1 = $1; print }')
  fi
}

# PID: sets `process_state`, which starts with the state's letter, and is empty if there is no such process.
read_process_state() {
  process_state=
  if [ -r /proc/self/stat ]; then
    { read -r stat <"/proc/$1/stat"; } 2>/dev/null && process_state=${stat##*) }
  else
    process_state=$(ps -o stat= -p "$1")
  fi
}

# Whether the keeper of the task in folder $1 lives. Sets `pid`.
is_alive() {
  [ -f "$1/pid" ] && read -r pid known <"$1/pid" && identify "$pid" && [ "$identity" = "$known" ]
}

is_running() { is_alive "$1" && [ ! -s "$1/exit" ]; }

# JOB: prints the ids of the processes that have its token or its mark. It needs a subshell.
marked_processes() {
  token="LAUNCHER_TASK_TOKEN=${root##*/}/$1/"
  if [ -r /proc/self/environ ]; then
    find_mark "$1"
    cd /proc && exec grep -lsF -e "$token" -e "Max file locks            $mark " [0-9]*/environ [0-9]*/limits
  else
    ps -Aww -E -o pid= -o command= | wanted=${token#*=} awk \
      'index($0, "LAUNCHER_TASK_" "TOKEN=" ENVIRON["wanted"]) { print $1 }'
  fi
}

# Prints PID PARENT GROUP for each process but the zombies. One whose other threads still run is no zombie.
process_table() {
  if [ -r /proc/self/stat ]; then
    cat /proc/[0-9]*/stat 2>/dev/null |
      LC_ALL=C awk '{ pid = $1; sub(/.*\) /, "") } $1 != "Z" || $18 > 1 { print pid, $2, $3 }'
  else
    ps -A -o pid= -o ppid= -o pgid= -o stat= | awk '$4 !~ /^Z/ { print $1, $2, $3 }'
  fi
}

# PID...: prints those that live, their descendants, and the members of the groups that they lead.
# Parents come first: a shell whose child ends before its own signal arrives would exit without running its trap.
families() {
  process_table | awk -v heads="$*" '
    { parent[$1] = $2; group[$1] = $3 }
    END {
      for (count = split(heads, head); count; count--) ours[head[count]]
      do {
        grew = 0
        for (pid in parent) {
          if (!(pid in ours) && ((parent[pid] in ours) || (group[pid] in ours))) { ours[pid]; grew = 1 }
        }
      } while (grew)
      for (pid in parent) {
        lineage = ""
        for (up = pid; (up in ours) && (up in parent); up = parent[up]) { delete ours[up]; lineage = up "\n" lineage }
        printf "%s", lineage
      }
    }'
}

# JOB [PID...]: whether the job has `processes`. The others were found a moment ago, and may be orphans by now.
has_processes() {
  for folder in "$root/jobs/$1"/attempt-*/*/*; do
    if is_alive "$folder"; then set -- "$@" "$pid"; fi
  done
  for path in $(marked_processes "$1"); do set -- "$@" "${path%/*}"; done
  shift
  processes=
  [ $# -gt 0 ] || return 1
  for pid in $(families "$@"); do
    # What a task started through sudo is not this user's to stop.
    if kill -0 "$pid" 2>/dev/null; then processes="$processes $pid"; fi
  done
  [ -n "$processes" ]
}

# shellcheck disable=SC2086
stop_job() {
  [ -n "$1" ] || return 0
  # After a cancel, the supervisor stops the job too. A second SIGTERM would cut short a task that saves its state.
  # The mark lasts until all processes have gone, which may be long after the tasks have ended.
  stopping=$root/jobs/$1/stopping first_signal=TERM
  [ ! -f "$stopping" ] || first_signal=
  for folder in "$root/jobs/$1"/attempt-*/*/*; do
    if [ -f "$folder/aside" ] && [ ! -f "$folder/pid" ]; then true >"$folder/command"; fi # It must not be woken now.
    is_running "$folder" || continue
    [ -f "$folder/stopped" ] || first_signal=TERM
    true >"$stopping"
    true >"$folder/stopped"
  done
  waited=0 processes=
  while has_processes "$1" $processes; do
    signal=
    [ "$waited" -eq 0 ] && signal=$first_signal
    [ "$waited" -ge "$GRACE_TENTHS" ] && signal=KILL
    if [ "$waited" -ge $((GRACE_TENTHS * 6)) ]; then
      echo "these processes survive SIGKILL:$processes" >&2
      return 1
    fi
    [ -z "$signal" ] || kill -s "$signal" $processes 2>/dev/null
    if [ "$waited" -eq 0 ]; then sleep 0.02; else sleep 0.1; fi # Most processes end at once.
    waited=$((waited + 1))
  done
  [ ! -f "$stopping" ] || rm -f "$stopping"
  [ ! -d "$root/jobs/$1/containers" ] || sh "$root/jobs/$1/container.sh" remove_all </dev/null
}

