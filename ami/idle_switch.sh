# shellcheck shell=sh
# Powers the node off when it is idle or past its deadline. Runs as root: idle_switch.sh NODE_ID IDLE_SECONDS DEADLINE
# A limit of 0 is none. Limits that a launch has written to the node's folder replace these.
node=$1 idle_seconds=$2 deadline=$3
PATH=$PATH:/usr/sbin:/sbin
umask 022

# A node that is started after its deadline has this long to be given a new one, or to hand over its logs.
GRACE_SECONDS=600
LEASE_SECONDS=45
BUSY_TICKS_PER_SECOND=10

uptime_seconds() { cut -d. -f1 /proc/uptime; }

node_folders() {
  getent passwd | cut -d: -f6 | sort -u | while read -r home; do
    [ ! -d "$home/.launcher-node/v1/$node" ] || echo "$home/.launcher-node/v1/$node"
  done
}

read_limits() {
  # Fields: the time of writing, the format, and the two limits.
  # shellcheck disable=SC2046
  set -- $(node_folders | while read -r folder; do cat "$folder/limits"; done | grep -E '^[0-9]+ 1( [0-9]+){2}$' |
    sort -n | tail -n 1)
  [ $# -lt 4 ] || idle_seconds=$3 deadline=$4
}

is_alive() {
  read -r pid boot _ <"$1/pid" && [ ! -f "$1/exit" ] && [ "$boot" = "$(cat /proc/sys/kernel/random/boot_id)" ] &&
    grep -qF LAUNCHER_TASK_TOKEN= "/proc/$pid/environ"
}

task_signs() {
  if [ -f "$1/progress" ]; then
    # A hung benchmark may still print, and burn CPU.
    tail -c 1000000 "$1/log" | grep -aE -f "$1/progress" | tail -n 1 | cksum
  elif [ -f "$1/port" ] && [ -f "$1/service" ] && command -v ss >/dev/null; then
    # A server says nothing, but it receives data while its job lives.
    ss -tin "sport = :$(cat "$1/port")" | grep -o 'bytes_received:[0-9]*' | sort
  else
    uptime_seconds
  fi
}

# Prints text that changes for as long as the node is in use.
signs_of_use() {
  node_folders | while read -r folder; do
    cat "$folder/limits"
    renewed=$(cut -d' ' -f3 "$folder/lease" | tr -cd 0-9)
    if [ $(($(date +%s) - ${renewed:-0})) -lt "$LEASE_SECONDS" ]; then uptime_seconds; fi
    for task in "$folder/jobs/$(cat "$folder/current")"/attempt-*/*/*; do
      if is_alive "$task"; then task_signs "$task"; fi
    done
  done
  # A terminal's access time is that of its last keystroke.
  stat -c '%n %X' /dev/pts/[0-9]*
  # The brackets keep grep from finding itself.
  if grep -qs 'launcher-user-comman[d]' /proc/[0-9]*/cmdline; then uptime_seconds; fi
}

# The /proc folders of users' processes, of root's that began in a login, and of those in containers.
processes_of_users() {
  {
    find /proc -maxdepth 1 -name '[0-9]*' -uid +499
    grep -lvsx 4294967295 /proc/[0-9]*/loginuid
    grep -lsE 'docker[-/]|libpod-' /proc/[0-9]*/cgroup
  } | cut -d/ -f1-3 | sort -u
}

# The CPU time of what users started by hand, but for the monitors that people leave running.
ticks_of_users() {
  processes_of_users | sed 's,$,/environ,' | xargs -r grep -LsE 'LAUNCHER_TASK_TOKEN=|LAUNCHER_IDLE_SWITCH=' |
    sed 's,environ$,stat,' | xargs -r cat | grep -vE '^[0-9]+ \((watch|[a-z]*top|nvidia-smi|gpustat)\)' |
    sed 's/.*) //' | awk '{ ticks += $12 + $13 + $14 + $15 } END { printf "%.0f\n", ticks }'
}

power_off() {
  logger -t launcher-idle-switch "$1"
  shutdown -h now || poweroff
  sleep 60
}

armed=$(date +%s) last_use=$(uptime_seconds) signs='' ticks=0 pause=1
while :; do
  echo $$ >"${0%/*}/pid"
  read_limits 2>/dev/null
  earlier_signs=$signs earlier_ticks=$ticks
  signs=$(signs_of_use 2>/dev/null) ticks=$(ticks_of_users 2>/dev/null)
  if [ "$signs" != "$earlier_signs" ] || [ $((ticks - earlier_ticks)) -ge $((pause * BUSY_TICKS_PER_SECOND)) ]; then
    last_use=$(uptime_seconds)
  fi
  due=$deadline
  [ "$deadline" -gt "$armed" ] || due=$((armed + GRACE_SECONDS))
  if [ "$deadline" -gt 0 ] && [ "$(date +%s)" -ge "$due" ]; then
    power_off "max_hours has passed"
  elif [ "$idle_seconds" -gt 0 ] && [ $(($(uptime_seconds) - last_use)) -ge "$idle_seconds" ]; then
    power_off "idle for $idle_seconds s"
  fi
  pause=10
  [ "$idle_seconds" -eq 0 ] || [ "$idle_seconds" -ge 100 ] || pause=1
  sleep "$pause"
done
