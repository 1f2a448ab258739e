# shellcheck shell=sh
# Writes a script unless it is there, and runs a command: sh -c "$(cat install.sh)" PATH TEXT COMMAND...
# It goes through cat, because dash's printf calls a full disk an "I/O error".
[ -s "$0" ] || { mkdir -p "${0%/*}" && printf %s "$1" | cat >"$0.$$" && mv -f "$0.$$" "$0"; } || exit 1
shift
exec "$@"
