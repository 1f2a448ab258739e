# shellcheck shell=sh disable=SC2154
# The part of job_folder.sh that copes with a full disk. A reserve of 4 MB is given up piece by piece, so that a job can
# be concluded and a clean-up job can start, also after several jobs in a row have filled the disk.
PIECE_KB=256
PIECES=16

# Writes a piece, because df knows nothing of quotas.
has_room() {
  printf "%$((PIECE_KB * 1024))s" '' >"$root/probe"
  set -- $?
  true >"$root/probe"
  return "$1"
} 2>/dev/null

make_room() {
  for piece in "$root"/reserve/*; do
    [ -f "$piece" ] && ! has_room || return 0
    rm -f "$piece"
  done
}

# Takes at most a quarter of what is free. The bytes are random, or a file system might compress them away.
fill_reserve() {
  [ ! -f "$root/reserve/1" ] || return 0
  pieces=$(df -Pk "$root" | awk -v size="$PIECE_KB" -v most="$PIECES" \
    'NR == 2 { count = int($4 / 4 / size); print (count < most ? count : most) }')
  [ "${pieces:-0}" -gt 0 ] && mkdir -p "$root/reserve" || return 0
  set --
  while [ $# -lt "$pieces" ]; do set -- "$@" "$root/reserve/$(($# + 1))"; done
  head -c $((PIECE_KB * 1024)) /dev/urandom | tee "$@" >/dev/null
} 2>/dev/null

# Ends a verb that could not write. dash calls a full disk an "I/O error".
cannot_write() {
  has_room || echo "No space left on device" >&2
  exit 1
}

