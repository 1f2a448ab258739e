# shellcheck shell=sh
# File transfers, run as: sh -c "$(cat files.sh)" files VERB PATH [ARGUMENT...]
set -eu
verb=$1
case $2 in
  \~ | \~/*) path=$HOME${2#\~} ;;
  /*) path=$2 ;;
  *) path=./$2 ;;
esac

scratch() {
  list=$(mktemp)
  trap 'rm -f "$list"' EXIT
}

# Enters the folder that PATH is in, and runs the function $1 on whatever matches the last part of PATH.
on_matches() {
  [ -d "${path%/*}/" ] || exit 0
  cd "${path%/*}/"
  IFS=
  # shellcheck disable=SC2086
  if [ -e "./${path##*/}" ]; then set -- "$1" "./${path##*/}"; else set -- "$1" ./${path##*/}; fi
  for match; do # The first may be a link that leads nowhere.
    case $match in ./*) [ ! -e "$match" ] || { "$@"; return; } ;; esac
  done
}

send_files() {
  # What can be read is sent before the rest is complained of. Links that lead in a circle hide nothing.
  unread=$(LC_ALL=C find -L "$@" -type f -print0 2>&1 >"$list" | grep -vE 'loop|Too many levels') || :
  if [ -s "$list" ]; then
    case $(tar --help 2>&1) in
      BusyBox*) tar -chf - "$@" ;; # It takes no list.
      *) COPYFILE_DISABLE=1 tar -chf - --null -T "$list" ;;
    esac
  fi
  [ -z "$unread" ] || { echo "$unread" >&2 && exit 1; }
}

list_changes() {
  for match; do
    if [ -d "$match" ]; then printf '%s/\0' "$match"; fi
  done
  if [ ! -e "$mark" ]; then
    find -L "$@" -type f -print0
  elif find "$mark" -cnewer "$mark" >/dev/null; then # A file that was moved or unpacked keeps its old mtime.
    find -L "$@" -type f -cnewer "$mark" -print0
  else # BusyBox's find knows only the mtime, in whole seconds. Its stat knows more.
    find -L "$@" -type f -newer "$mark" -print0 || :
    # shellcheck disable=SC2016
    TZ=UTC0 since=$(TZ=UTC0 stat -c %y "$mark") find -L "$@" -type f ! -newer "$mark" -exec sh -c '
      for name; do [ "$(stat -Lc %z "$name")" \< "$since" ] || printf "%s\0" "$name"; done' changes {} +
  fi 2>/dev/null || :
}

case $verb in
  put) # MODE SIZE NAME: standard input becomes the file, whole or not at all. A folder receives it as NAME.
    case $path in */) mkdir -p "$path" ;; esac
    if [ -d "$path" ]; then path=$path/$5; fi
    mkdir -p "${path%/*}/"
    draft=$(mktemp "${path%/*}/.launcher.XXXXXX")
    trap 'rm -f "$draft"' EXIT
    cat >"$draft"
    # A broken connection looks like the end of the input.
    [ "$(wc -c <"$draft")" -eq "$4" ]
    chmod "$3" "$draft"
    mv -f "$draft" "$path"
    ;;
  unpack) # Standard input is a tar archive.
    mkdir -p "$path"
    tar -xof - -C "$path"
    ;;
  locate) # NAME: the real folder and name that `put` would write, and whether the folder is new.
    name=$3 new=
    if [ -z "$name" ]; then
      while case $path in ?*/ | ?*/.) ;; *) false ;; esac; do path=${path%/*}; done
      if [ ! -d "$path" ] && { [ -e "$path" ] || [ -L "$path" ]; }; then name=${path##*/} path=${path%/*}/; fi
    elif [ ! -d "$path" ] && [ -n "${path##*/}" ]; then
      name=${path##*/} path=${path%/*}/
    fi
    [ -d "$path" ] || new=new
    mkdir -p "$path"
    cd -P "$path"
    printf '\0%s\0%s\0%s' "$PWD" "$name" "$new"
    ;;
  rename) # SUFFIX: added to each name in the input. A second run changes nothing.
    cd "$path"
    # shellcheck disable=SC2016
    xargs -0 sh -c 'for name; do [ -e "$name$0" ] || [ -L "$name$0" ] || mv "$name" "$name$0" || exit; done' "$3"
    ;;
  stat) # FOLLOW: a kind, a name and a detail for each name in the input that exists, and checksums in batches.
    cd "$path" 2>/dev/null || { cat >/dev/null && exit; }
    if command -v sha256sum >/dev/null; then sum=sha256sum; else sum='shasum -a 256'; fi
    # shellcheck disable=SC2016
    sum=$sum follow=$3 xargs -0 sh -c '
      for name; do
        kind=f target=
        if [ -L "$name" ] && [ -z "$follow" ]; then
          kind=l target=$(readlink "$name")
          [ ! -d "$name" ] || kind=ld
        elif [ -d "$name" ]; then kind=d
        elif [ ! -e "$name" ]; then continue
        elif [ -x "$name" ]; then kind=fx
        fi
        printf "%s\0%s\0%s\0" "$kind" "$name" "$target"
      done
      printf "sums\0\0"
      [ $# -eq 0 ] || find ${follow:+-L} "$@" -prune -type f -exec $sum {} + 2>/dev/null
      printf "\0"' stat
    ;;
  remove) # The files and empty folders named in the input, and the folders that this leaves empty.
    cd "$path"
    # shellcheck disable=SC2016
    xargs -0 sh -c 'for name; do { rm -f "$name" || rmdir "$name"; } && rmdir -p "${name%/*}"; done; :' remove
    ;;
  fetch) # A tar of the files in PATH, whose last part may have wildcards. Nothing if there are none.
    scratch
    on_matches send_files
    ;;
  changes) # MARK: the folders that PATH matches, with a final slash, and the files there that changed after MARK.
    mark=$PWD/$3
    on_matches list_changes
    ;;
  pack) # PATTERN: a gzipped tar of the files with such a name; nothing if there is no such folder.
    [ -d "$path" ] || exit 0
    cd "$path"
    find . -type f -name "$3" | COPYFILE_DISABLE=1 tar -czf - -T -
    ;;
esac
