# shellcheck shell=bash
# Runs a command with errexit and pipefail, where a pipe that its reader closes is no error:
#   bash closed_pipes.sh READER_PATTERN COMMAND
# bash has no option for that, and a trap comes too late for && and `if`. So `A | head` is run as
# `A | launcher_read head || FORGIVE`.

# READER...: exits with 141, the code for SIGPIPE, if it cuts off a writer.
launcher_read() {
  "$@" || return
  # A writer that is nearly done may finish, so that its exit code means what it says.
  local rest code=0
  IFS= read -r -d '' -n 65536 -t 1 rest || code=$?
  [ "$code" -eq 1 ] || return 141
}

# Sets launcher_code to what the last pipeline should have exited with. Fails if the last command was no pipeline.
launcher_judge() {
  local codes=("$?" "${PIPESTATUS[@]}") index is_cut=
  launcher_code=${codes[0]}
  [ ${#codes[@]} -gt 2 ] || return 1
  for ((index = ${#codes[@]} - 1; index > 0; index--)); do
    case $is_cut${codes[index]} in
      0 | cut0) ;;
      141 | cut141) is_cut='cut' ;;
      cut1 | cut120 | cut23) ;; # Python and curl survive SIGPIPE, and then exit with these.
      *) launcher_code=${codes[index]} && return 0 ;;
    esac
  done
  [ -z "$is_cut" ] || launcher_code=0
}

launcher_return() { return "$launcher_code"; }

# When the left side of `X && A | head` fails, the shell must go on, as it does for any left side.
FORGIVE=' || if launcher_judge; then launcher_return; else launcher_return && :; fi'
QUOTED="'[^']*'"'|"([^"\\]|\\.)*"|\\.|\$\(\(?[^()]*\)?\)|\$\{[^}]*\}'
WORD_PART="$QUOTED|[<>]&|&>|[^[:space:]|&;()'\"\`\\#]|[^[:space:]|&;()'\"\`\\]#"
REST_OF_PIPELINE="^($WORD_PART|[[:blank:]]|\\|&?[[:space:]]*($WORD_PART))*"
READER="[^|]\\|&?([[:space:]]|\\\\)*(($1)([^[:alnum:]_.=/-].*)?)\$"

parses() { "$BASH" -O extglob -n -c "$1" 2>/dev/null; }

# BEFORE TEXT AFTER: whether TEXT can go between the two as shell code. Within quotes, a comment or a here-document,
# nonsense would parse as well.
fits() { parses "$1$2$3" && ! parses "$1 | | $3"; }

edited='' rest=$2
while [[ $rest =~ $READER ]]; do
  reader=${BASH_REMATCH[2]}
  edited+=${rest:0:${#rest}-${#reader}}
  rest=$reader
  [[ $rest =~ $REST_OF_PIPELINE ]]
  pipeline=${BASH_REMATCH[0]}
  after=${rest:${#pipeline}}
  if fits "$edited" 'launcher_read ' "$rest" && fits "$edited$pipeline" "$FORGIVE " "$after"; then
    edited+="launcher_read $pipeline$FORGIVE "
    rest=$after
  fi
done

export -f launcher_read launcher_judge launcher_return
exec "$BASH" -e -o pipefail -c "$edited$rest"
