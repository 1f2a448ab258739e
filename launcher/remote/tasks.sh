# shellcheck shell=sh disable=SC2154
# The part of job_folder.sh that starts tasks, and keeps each one's log and exit code.
MOST_OPEN_FILES=1048576
# Unless a scope is delegated, systemd ends all of it when one process runs out of memory. Old versions lack OOMPolicy.
IN_OWN_SCOPE='systemd-run --user --scope --quiet --property=Delegate=yes'
# The longest that sidecars wait for their launcher.
WAKE_SECONDS=20

# The shell for a task's command: activation scripts are written for bash.
choose_shell() { if command -v bash >/dev/null; then task_shell=bash; else task_shell='sh'; fi; }

# systemd may kill a login's processes when it ends. It spares those of a lingering user's own manager.
can_outlive_login() {
  [ -n "${XDG_SESSION_ID:-}" ] || return 1
  lingers() { [ "$(loginctl show-user "$(id -un)" --property=Linger)" = Linger=yes ]; }
  { lingers || { loginctl --no-ask-password enable-linger && lingers; }; } && $IN_OWN_SCOPE true
} </dev/null >/dev/null 2>&1

# Sets `scope` and `prctl`, with which `spawn` frees a keeper from this login.
choose_detach() {
  scope='' prctl=''
  if can_outlive_login; then scope=$IN_OWN_SCOPE; fi
  if command -v setsid >/dev/null; then has_subreaper || :; fi
}

# TASK ENTER: starts the keeper of the task in `folder`, and returns once it can be found and followed. ENTER is the
# command, if any, that leads into the task's network.
spawn() {
  # The task may fill the disk, so its exit code gets its room now.
  echo >"$folder/exit.draft" && true >>"$folder/log" || return
  # The keeper holds `alive` open for life, so readers learn of its end without polling.
  [ -p "$folder/output" ] || mkfifo "$folder/alive" "$folder/output" || return
  token=${root##*/}/$job/$1 prefix="$scope $2"
  set -- sh "$self" keep "$job" "$1"
  if [ -n "$prctl" ]; then
    set -- setsid perl -e "$SUBREAPER" "$prctl" "$@"
  elif command -v setsid >/dev/null; then
    set -- setsid "$@"
  else
    set -- perl -MPOSIX -e 'setsid; exec @ARGV' "$@"
  fi
  # This waits for the keeper to close descriptor 7.
  # shellcheck disable=SC2086
  : "$(PERL_BADLANG=0 LAUNCHER_TASK_TOKEN=$token $prefix "$@" 7>&1 </dev/null >>"$folder/log" 2>&1 9<>"$folder/alive" &)"
}

# PATH TEXT: writes a file that only this user may read.
write_private() {
  umask 077
  printf '%s\n' "$2" >"$1"
  set -- $?
  umask "$usual_umask"
  return "$1"
}

# TASK KIND PORT PROGRESS COMMAND: writes a task's files, unless it has been started. PORT and PROGRESS are for the idle
# switch. Sets `folder`.
write_task() {
  folder=$root/jobs/$job/$1
  [ ! -f "$folder/pid" ] || return 0
  true >"$folder/$2" && { [ -z "$3" ] || echo "$3" >"$folder/port"; } &&
    { [ -z "$4" ] || printf '%s\n' "$4" >"$folder/progress"; } && write_private "$folder/command" "$5"
}

# TASK KIND PORT PROGRESS COMMAND ENTER
start_task() {
  # Many slow starts can outlast the lock, and so let a cancel in.
  write_task "$@" && { [ -f "$folder/pid" ] || [ -f "$root/jobs/$job/cancel" ] || spawn "$1" "$6"; }
}

# Stores the job's `record` and its `marks`. A mark that is there keeps its time.
open_attempt() {
  write_private "$root/jobs/$job/job.json.$$" "$record" && replace_record job.json || return
  for name in $marks; do true >>"$root/jobs/$job/$name" || return; done
}

# HOLDER: carries out the request on standard input, which is compressed so that gzip notices if it was cut short. It
# is shell text that may set `record` and `marks`, lists the tasks' `folders`, and defines `start_tasks`.
start() {
  make_room
  request=$(gzip -d) || exit 1
  record='' usual_umask=$(umask)
  eval "$request"
  # shellcheck disable=SC2086
  [ -z "$folders" ] || (cd "$root/jobs/$job" && exec mkdir -p $folders) || cannot_write
  choose_detach
  lock
  read_lease_state "$1"
  if [ "$lease_state" = held ] && ! { { [ -z "$record" ] || open_attempt; } && start_tasks; }; then
    unlock
    cannot_write
  fi
  unlock
  echo "$lease_state"
}

# Whether the task in folder $1 is a sidecar that has yet to be started. `stop_job` empties the command of such a one.
is_waiting() { [ -f "$1/aside" ] && [ -s "$1/command" ] && [ ! -s "$1/pid" ]; }

# Succeeds for only one of those who want to start the sidecar in `folder`.
claim() {
  (set -C && true >"$folder/exit.draft") 2>/dev/null && return
  [ -f "$folder/exit.draft" ] || [ -s "$folder/pid" ] || cannot_write
  return 1
}

# ATTEMPT: starts the sidecars that wait.
wake() {
  trap : TERM # `cancel_alarm` must not come between a claim and its start.
  has_waiting "$1" || return 0
  make_room
  choose_detach
  for folder in "$root/jobs/$job/$1"/*/*; do
    if is_waiting "$folder" && claim && ! spawn "${folder#"$root/jobs/$job/"}" ''; then
      rm -f "$folder/exit.draft" # So that it can be tried again.
      cannot_write
    fi
  done
}

# ATTEMPT: whether any of its sidecars waits.
has_waiting() {
  for sibling in "$root/jobs/$job/$1"/*/*; do
    if is_waiting "$sibling"; then return 0; fi
  done
  return 1
}

# ATTEMPT: wakes the sidecars if the launcher does not, because it has ended or its link has gone silent.
watch_over_sidecars() {
  trap 'kill $!; exit' TERM
  seconds=0
  while [ -f "$root/lease" ] && [ $((seconds += 1)) -le "$WAKE_SECONDS" ]; do
    sleep 1 &
    wait $! && has_waiting "$1" || exit
  done
  trap - TERM
  exec sh "$self" wake "$job" "$1"
}

# ATTEMPT: does that in the background, until `cancel_alarm`.
set_alarm() {
  alarm=
  [ ! -f "$folder/aside" ] && has_waiting "$1" || return 0
  (exec >/dev/null 4>&- 8>&- 9>&- && watch_over_sidecars "$1") &
  alarm=$!
  identify "$alarm"
  alarm_identity=$identity
}

cancel_alarm() {
  [ -n "$alarm" ] && identify "$alarm" && [ -n "$identity" ] && [ "$identity" = "$alarm_identity" ] && kill "$alarm"
}

# Copies descriptor 5 to descriptor 8, the log, and prints which process does it. A full disk loses lines, not the task.
copy_output() {
  cat <&5 >&8 &
  echo "copier=$!"
  exec >/dev/null
  wait $!
  code=$?
  while [ "$code" -ne 0 ]; do
    if [ "$code" -eq 1 ]; then true >"$folder/log-cut"; fi
    cat <&5 >&8
    code=$?
  done
}

# Waits until the copier has written all that it was given, or failed to. A child of the task may keep its input open.
await_copier() {
  hundredths=0
  until [ -f "$folder/log-cut" ] || [ "$hundredths" -ge 500 ]; do
    read_process_state "$copier"
    case $process_state in
      [DU]*) ;; # It waits for the disk.
      R*) hundredths=$((hundredths + 1)) ;; # A child may print without a pause.
      Z* | '')
        read_process_state "$copier_parent"
        case $process_state in Z* | '') return 0 ;; *) hundredths=$((hundredths + 1)) ;; esac
        ;;
      *) return 0 ;;
    esac
    sleep 0.01
  done
}

raise_open_files_limit() {
  # shellcheck disable=SC3045
  for limit in "$MOST_OPEN_FILES" "$(ulimit -Hn)" 10240; do # The last is what macOS allows, whatever it says.
    if ulimit -Sn "$limit"; then return; fi
  done
}

note_full_disk() {
  [ -f "$folder/log-cut" ] || ! has_room || return 0
  make_room
  true >"$folder/disk-full"
  # For whoever reads the log later. workloads/command/log.py knows this line.
  if [ -f "$folder/log-cut" ] && [ ! -f "$folder/aside" ]; then
    printf '\n%s\n' "launcher: lines are missing from this log, because the node's disk was full." >&8
  fi
}

# TASK: the detached parent of a task, which records its exit code.
keep() {
  folder=$root/jobs/$job/$1
  # The shell's own "Killed" is not the task's output.
  exec 8>&2 2>/dev/null
  unset PERL_BADLANG
  # The copier and this shell outlive the task when the whole group is told to stop.
  trap '' TERM
  mark_processes "$job"
  raise_open_files_limit
  # The task writes to a pipe, because `>/dev/stderr` would open a file anew, and empty it.
  # shellcheck disable=SC2094
  exec 6<>"$folder/output" 5<"$folder/output" 4>"$folder/output" 6>&-
  eval "$(exec 4>&- 7>&- 9>&-; copy_output & echo "copier_parent=$!")"
  was_told_to_stop=
  trap 'was_told_to_stop=yes' TERM
  identify $$
  echo "$$ $identity" >"$folder/pid"
  exec 5<&- 7>&-
  choose_shell
  set_alarm "${1%%/*}"
  (exec "$task_shell" "$folder/command" >&4 2>&4 4>&- 8>&- 9>&-)
  code=$?
  trap '' TERM
  exec 4>&-
  cancel_alarm
  await_copier
  note_full_disk
  # A program that saves its state at a shutdown may exit with 0, which would pass for finished.
  if [ -n "$was_told_to_stop" ] && [ "$(systemctl is-system-running)" = stopping ]; then return; fi
  echo "$code" 1<>"$folder/exit.draft" && mv -f "$folder/exit.draft" "$folder/exit"
}
