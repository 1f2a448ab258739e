# shellcheck shell=sh
# Writes a script unless it is there, and runs a command: sh -c "$(cat install.sh)" PATH TEXT COMMAND...
[ -s "$0" ] || { mkdir -p "${0%/*}" && printf %s "$1" >"$0.$$" && mv -f "$0.$$" "$0"; } || exit 1
shift
exec "$@"
