# shellcheck shell=sh
# Prints a word if the kernel has killed for lack of memory since it was last run: sh -c "$(cat oom_kills.sh)" CACHE_FILE
# With cgroup v1, or if the kubelet is told so, that takes one process and leaves the pod running.
kills=$(cat /sys/fs/cgroup/memory.events /sys/fs/cgroup/memory/memory.oom_control 2>/dev/null | grep '^oom_kill [1-9]')
[ "$kills" = "$(cat "$0" 2>/dev/null)" ] || echo killed
echo "$kills" >"$0"
