# shellcheck shell=sh disable=SC2154
# Keeps jobs on a node. With disk.sh, processes.sh and tasks.sh before it, it is run as:
#   sh FOLDER/FILE VERB JOB [ARGUMENT...]
# FOLDER belongs to one node id; docs/formats.md describes it. TASK is attempt-N/ROLE/INDEX.
# Every verb is safe to repeat, because a connection may break before the answer arrives.
# Most of a verb's time goes into starting processes, so functions answer in variables and use built-ins.
set -u
case $0 in /*) self=$0 ;; *) self=$PWD/$0 ;; esac
root=${self%/*}
verb=$1
job=$2
shift 2

LEASE_SECONDS=45

read_current() { { read -r current <"$root/current"; } 2>/dev/null || current=; }

# NAME: puts the draft of the job's record or outcome in place. An earlier outcome must not overrule a new record.
replace_record() {
  mv -f "$root/jobs/$job/$1.$$" "$root/jobs/$job/$1" || return
  [ "$1" = outcome.json ] || [ ! -f "$root/jobs/$job/outcome.json" ] || rm -f "$root/jobs/$job/outcome.json"
}

lock() {
  tries=0
  # Held for milliseconds, so after five seconds its holder is dead.
  until mkdir "$root/lock" 2>/dev/null || [ $((tries += 1)) -gt 100 ]; do
    [ -d "$root" ] || exit 1
    # A disk that has no room for the lock is not worth waiting for.
    [ -d "$root/lock" ] || has_room || return 0
    sleep 0.05
  done
}

unlock() { rmdir "$root/lock" 2>/dev/null || :; }

is_working() {
  for folder in "$root/jobs/$1"/attempt-*/*/*; do
    if [ -f "$folder/main" ] && is_running "$folder"; then return 0; fi
  done
  return 1
}

# --- The lease: "HOLDER PID TIME", where PID is the `hold` that renews it.

# Whether the lease has a `holder`, other than HOLDER if that is given.
is_leased() {
  [ -f "$root/lease" ] && read -r holder _ renewed <"$root/lease" && [ "$holder" != "${1:-}" ] &&
    [ $(($(date +%s) - renewed)) -lt "$LEASE_SECONDS" ]
}

renews_lease() {
  [ -f "$root/lease" ] && read -r _ renewer _ <"$root/lease" && [ "$renewer" = $$ ]
}

# Whether HOLDER had the job before someone else took it. What it knows of the job is then out of date for good.
is_superseded() {
  had='' last=''
  [ -f "$root/jobs/$job/holders" ] && while read -r line; do
    last=$line
    [ "$line" != "$1" ] || had=yes
  done <"$root/jobs/$job/holders"
  [ -n "$had" ] && [ "$last" != "$1" ]
}

# Sets `lease_state` to what HOLDER may do: held, cancelled or lost.
read_lease_state() {
  read_current
  if [ -f "$root/jobs/$job/cancel" ]; then
    lease_state=cancelled
  elif [ "$current" = "$job" ] && ! is_leased "$1" && ! is_superseded "$1"; then
    lease_state=held
  else
    lease_state=lost
  fi
}

# HOLDER: makes the job the node's current one, and HOLDER its supervisor.
write_lease() {
  drafts=$root/jobs/$job
  mkdir -p "$drafts" && echo "$job" >"$drafts/current" && echo "$1 $$ $(date +%s)" >"$drafts/lease" &&
    mv -f "$drafts/current" "$drafts/lease" "$root" && echo "$1" >>"$drafts/holders"
}

# HOLDER SPARED BYTES: takes the lease, clears what an earlier job left, and unpacks the first BYTES of the input into
# the job's folder. It then renews the lease for each line of input. The end of the input shows that the holder is gone,
# and frees the lease at once.
hold() {
  trap '' PIPE HUP
  make_room
  lock
  read_current
  earlier=$current
  [ "$earlier" != "$job" ] || earlier=
  if { [ -d "$root/jobs/$job" ] && [ "$current" != "$job" ]; } || is_superseded "$1"; then
    refusal=lost
  elif is_leased "$1"; then
    refusal="supervised $current"
  elif [ -n "$earlier" ] && { [ "$2" = any ] || { [ "$2" = work ] && is_working "$earlier"; }; }; then
    refusal="working $earlier"
  else
    refusal=
    write_lease "$1"
  fi || { unlock; cannot_write; }
  unlock
  if [ -n "$refusal" ]; then
    echo "$refusal"
    return
  fi
  trap 'if renews_lease; then rm -f "$root/lease"; fi' EXIT
  stop_job "$earlier" || exit 1
  [ "$3" -eq 0 ] || head -c "$3" | tar -xzof - -C "$root/jobs/$job" || cannot_write
  read_lease_state "$1"
  echo "$lease_state $root/jobs/$job"
  fill_reserve
  while read -r _; do
    lock
    # In place, which takes no room on a full disk. The line keeps its length.
    if renews_lease; then echo "$1 $$ $(date +%s)" 1<>"$root/lease"; fi
    unlock
    read_lease_state "$1"
    echo "$lease_state"
  done
}

# --- Reading tasks

# TASK OFFSET: prints the log as it grows, until the task ends or the input closes.
follow() {
  folder=$root/jobs/$job/$1
  [ ! -s "$folder/exit" ] || return 0
  # Opening for both directions first keeps the read-only open from blocking.
  exec 8<>"$folder/alive"
  exec 7<"$folder/alive" 8>&- 6<&0
  tail -c "+$(($2 + 1))" -f "$folder/log" &
  helpers=$!
  read -r _ <&7 &
  task_end=$!
  { read -r _ <&6; kill "$task_end"; } >/dev/null 2>&1 &
  wait "$task_end" 2>/dev/null
  kill "$helpers" $! 2>/dev/null
  wait 2>/dev/null
}

# Sets `state` to waiting, running, stopped, vanished, unstarted or the exit code of the task in folder $1.
read_state() {
  if [ -f "$1/stopped" ]; then
    state=stopped
  elif is_waiting "$1"; then
    state=waiting
  elif is_running "$1"; then
    state=running
  elif [ -f "$1/log" ]; then
    { read -r state <"$1/exit"; } 2>/dev/null || state=vanished
  else
    state=unstarted
  fi
}

# TASK OFFSET: prints the rest of the log, and on standard error the disk's and the task's state.
rest() {
  folder=$root/jobs/$job/$1
  read_state "$folder"
  [ -d "$root/jobs/$job" ] || exit 1
  [ ! -s "$folder/log" ] || tail -c "+$(($2 + 1))" "$folder/log" || exit 1
  disk=fine
  if [ -f "$folder/disk-full" ] || { [ "$state" = vanished ] && ! has_room; }; then disk=full; fi
  if [ -f "$folder/log-cut" ]; then disk='cut'; fi
  echo "$disk $state" >&2
}

# Prints TASK STATE SIZE TIME for the tasks of all attempts. TIME is that of a task's end, or of its last output.
tasks() {
  for folder in "$root/jobs/$job"/attempt-*/*/*; do
    [ -f "$folder/log" ] || continue
    read_state "$folder"
    last=$folder/exit
    [ -f "$last" ] || last=$folder/log
    echo "${folder#"$root/jobs/$job/"} $state $(wc -c <"$folder/log") $(date -r "$last" +%s)"
  done
}

# TASK HOST PORT: succeeds once the port answers, and fails if the task ends first.
await_port() {
  while is_alive "$root/jobs/$job/$1"; do
    if command -v bash >/dev/null; then
      bash -c ': <"/dev/tcp/$0/$1"' "$2" "$3" 2>/dev/null && return 0
    else
      nc -z "$2" "$3" && return 0
    fi
    sleep 0.2
  done
  return 1
}

# Gives a supervisor the time to notice a cancel and to fetch the last output. One that is suspended gets it once.
await_release() {
  tenths=0
  while is_leased && [ ! -f "$root/jobs/$job/outwaited" ]; do
    [ $((tenths += 1)) -lt 150 ] || { touch "$root/jobs/$job/outwaited"; return 0; }
    sleep 0.1
  done
}

# Gives someone who watches from another computer the time to fetch the last output and the result.
await_watcher() {
  tenths=0
  while [ -n "$(find "$root/jobs/$job/watched" -mmin -1 2>/dev/null)" ] && [ $((tenths += 1)) -lt 200 ]; do
    sleep 0.1
  done
}

case $verb in
  hold | start | wake | keep | follow | rest | tasks | await_port | await_release | await_watcher) "$verb" "$@" ;;
  publish) # NAME: standard input is that file, compressed, so that gzip notices if it was cut short.
    make_room
    umask 077
    gzip -d >"$root/jobs/$job/$1.$$" && replace_record "$1"
    ;;
  run) # As a child: over SSH, a command that a signal ends looks like a broken connection.
    choose_shell
    (
      mark_processes "$job" 2>/dev/null
      # shellcheck disable=SC2016
      LAUNCHER_TASK_TOKEN=${root##*/}/$job/0/script exec $task_shell -c 'eval "$(cat)"'
    )
    exit
    ;;
  stop) # [HOLDER]: prints the lease's state. One who has been superseded must not end what its successor watches.
    if [ $# -gt 0 ] && is_superseded "$1"; then echo superseded && exit; fi
    stop_job "$job" || exit 1
    [ $# -eq 0 ] || { read_lease_state "$1" && echo "$lease_state"; }
    ;;
  describe) # Prints the record of JOB, or else of the current job, if it has begun an attempt. Then its outcome.
    read_current
    cd "$root/jobs/${job:-$current}" 2>/dev/null && [ -f job.json ] || exit 0
    cat job.json && echo && { [ ! -f outcome.json ] || cat outcome.json; }
    ;;
  watch) # Prints the lease's holder, and asks it not to end the nodes before `unwatch`.
    if is_leased; then echo "$holder" && touch "$root/jobs/$job/watched"; fi
    ;;
  unwatch) rm -f "$root/jobs/$job/watched" ;;
  cancel) # Marks the current job, whatever JOB is, and prints its name if anything is left of it.
    make_room
    lock
    read_current
    if [ -n "$current" ]; then
      touch "$root/jobs/$current/cancel" # On a read-only disk, the tasks must still be stopped.
      if is_leased || has_processes "$current"; then echo "$current"; fi
    fi
    unlock
    ;;
  *) echo "unknown verb $verb" >&2 && exit 1 ;;
esac
