# shellcheck shell=sh
# Stops a user's command unless told that it has finished, run as: sh -c "$(cat command_guard.sh)" guard TOKEN
# The input ends without a line on Ctrl-C, and also when the launcher is killed or its connection closes.
trap '' HUP PIPE
read -r _ && exit

processes() {
  if [ -r /proc/self/environ ]; then
    grep -lsF "LAUNCHER_COMMAND_TOKEN=$1" /proc/[0-9]*/environ | cut -d/ -f3
  else
    ps -Aww -E -o pid= -o command= | wanted=$1 awk \
      'index($0, "LAUNCHER_COMMAND_" "TOKEN=" ENVIRON["wanted"]) { print $1 }'
  fi
}

tenths=0
while found=$(processes "$1") && [ -n "$found" ]; do
  # shellcheck disable=SC2086
  case $tenths in
    0) kill -s TERM $found ;;
    [3-5]?) kill -s KILL $found ;;
    60) exit 1 ;;
  esac 2>/dev/null
  sleep 0.1
  tenths=$((tenths + 1))
done
