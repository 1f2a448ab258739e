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
NEWLINE='
'

# What runs in every round starts few processes, to leave the node to its job.
read_uptime() { IFS=. read -r uptime _ </proc/uptime; }

find_node_folders() {
  folders='' users=$(getent passwd)
  while IFS=: read -r _ _ _ _ _ home _; do
    [ ! -d "$home/.launcher-node/v1/$node" ] || folders=$folders$home/.launcher-node/v1/$node$NEWLINE
  done <<EOF
$users
EOF
}

are_numbers() { for each; do case $each in '' | *[!0-9]*) return 1 ;; esac; done; }

# Takes the newest limits, and sets `is_led` if a launcher holds a lease.
read_folders() {
  newest=0 is_led=
  while IFS= read -r folder; do
    [ -n "$folder" ] || continue
    if read -r written format idle end <"$folder/limits" && are_numbers "$written" "$idle" "$end" &&
      [ "$format" = 1 ] && [ "$written" -ge "$newest" ]; then
      newest=$written idle_seconds=$idle deadline=$end
    fi
    if read -r _ _ renewed <"$folder/lease" && are_numbers "$renewed" &&
      [ "$renewed" -gt $((now - LEASE_SECONDS)) ]; then is_led=yes; fi
  done <<EOF
$folders
EOF
}

is_alive() {
  read -r pid boot _ <"$1/pid" && [ ! -f "$1/exit" ] && [ "$boot" = "$(cat /proc/sys/kernel/random/boot_id)" ] &&
    grep -qF LAUNCHER_TASK_TOKEN= "/proc/$pid/environ"
}

task_signs() {
  if [ -f "$1/progress" ]; then
    # A hung benchmark may still print, and burn CPU.
    tail -c 1000000 "$1/log" | grep -aE -f "$1/progress" | tail -n 1 | cksum
  elif [ -f "$1/port" ] && [ -f "$1/service" ]; then
    # A server says nothing, but it receives data while its job lives.
    if command -v ss >/dev/null; then
      ss -tin "sport = :$(cat "$1/port")" | grep -o 'bytes_received:[0-9]*' | sort
    else
      grep ^Tcp: /proc/net/snmp
    fi
  else
    echo "$uptime"
  fi
}

# Prints text that changes for as long as the node is in use.
signs_of_use() {
  printf %s "$folders" | while read -r folder; do
    cat "$folder/limits"
    for task in "$folder/jobs/$(cat "$folder/current")"/attempt-*/*/*; do
      if is_alive "$task"; then task_signs "$task"; fi
    done
  done
  # A terminal's access time is that of its last keystroke.
  stat -c '%n %X' /dev/pts/[0-9]*
  # The brackets keep grep from finding itself.
  if grep -qs 'launcher-user-comman[d]' /proc/[0-9]*/cmdline; then echo "$uptime"; fi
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

read_uptime
armed=$(date +%s) armed_uptime=$uptime last_use=$uptime signs='' ticks=0 pause=1
while :; do
  echo $$ >"${0%/*}/pid"
  now=$(date +%s)
  read_uptime
  find_node_folders
  read_folders 2>/dev/null
  earlier_signs=$signs earlier_ticks=$ticks
  # A node that has a launcher, or has only just booted for one, needs no closer look.
  if [ -n "$is_led" ] || [ $((uptime - armed_uptime)) -lt $((idle_seconds / 30)) ]; then
    last_use=$uptime
  else
    signs=$(signs_of_use 2>/dev/null) ticks=$(ticks_of_users 2>/dev/null)
  fi
  if [ "$signs" != "$earlier_signs" ] || [ $((ticks - earlier_ticks)) -ge $((pause * BUSY_TICKS_PER_SECOND)) ]; then
    last_use=$uptime
  fi
  due=$deadline
  [ "$deadline" -gt "$armed" ] || due=$((armed + GRACE_SECONDS))
  if [ "$deadline" -gt 0 ] && [ "$now" -ge "$due" ]; then
    power_off "max_hours has passed"
  elif [ "$idle_seconds" -gt 0 ] && [ $((uptime - last_use)) -ge "$idle_seconds" ]; then
    power_off "idle for $idle_seconds s"
  fi
  pause=10
  [ "$idle_seconds" -eq 0 ] || [ "$idle_seconds" -ge 100 ] || pause=1
  sleep "$pause"
done
