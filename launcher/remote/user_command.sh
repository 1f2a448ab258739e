# shellcheck shell=sh disable=SC2154,SC2016
# Runs a user's command in the login's own shell. Reads launcher_command and LAUNCHER_COMMAND_TOKEN.

# This watcher lives as long as the command, for ami/idle_switch.sh to see. The quotes keep its name off this
# shell's own command line. When command_guard.sh stops it, it takes along those of its group that lack the token.
sh -c '
  trap "trap \"\" TERM; kill -s TERM 0; sleep 2; kill -s KILL 0" TERM
  echo
  exec >/dev/null
  while kill -0 "$1"; do sleep 1 & wait; done
' launcher-user-'command' $$ </dev/null 2>/dev/null &

# The launcher answers the watcher's empty line, unless it has been interrupted meanwhile.
read -r _ || exit
# In a subshell, so that death by a signal comes back as an exit code.
(eval "$launcher_command")
exit $?
