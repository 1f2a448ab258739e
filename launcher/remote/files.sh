# shellcheck shell=sh
# File transfers, run as: sh -c "$(cat files.sh)" files VERB PATH [ARGUMENT...]
set -eu
verb=$1
case $2 in
  \~ | \~/*) path=$HOME${2#\~} ;;
  /*) path=$2 ;;
  *) path=./$2 ;;
esac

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
  pack) # PATTERN: a gzipped tar of the files with such a name; nothing if there is no such folder.
    [ -d "$path" ] || exit 0
    cd "$path"
    find . -type f -name "$3" | COPYFILE_DISABLE=1 tar -czf - -T -
    ;;
esac
