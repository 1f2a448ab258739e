# shellcheck shell=sh
# Hands new limits to the idle switch, and prints whether it runs: set_limits.sh NODE_FOLDER IDLE_SECONDS DEADLINE
set -eu
[ -d "$1" ] || mkdir -p "$1"
echo "$(date +%s) 1 $2 $3" >"$1/limits.$$"
mv -f "$1/limits.$$" "$1/limits"

tenths=0
until { read -r pid </run/launcher-idle-switch/pid; } 2>/dev/null && [ -d "/proc/$pid" ]; do
  # It is worth waiting for only if the user data has set it up, or may still do so.
  if [ $((tenths += 1)) -gt 150 ] || { [ ! -d /run/launcher-idle-switch ] &&
    { [ ! -d /run/cloud-init ] || [ -e /run/cloud-init/result.json ]; }; }; then
    echo unarmed
    exit
  fi
  sleep 0.1
done
echo armed
