# shellcheck shell=sh
# The first process of a container: container_init.sh PURPOSE HOME SIZE
# The first SIZE bytes of its input are the script to run. The end of the input ends the container.
# PURPOSE is task, or for a container that runs as root and becomes the prepared image, setup or account.
purpose=$1 node_home=$2 size=$3
job=${0%/*}
GRACE_SECONDS=4 # Less than that of processes.sh, so that the engine has the time to clean up.

# Tasks run as the owner of the node's files, who is root under a rootless engine. Programs look that user up by number.
add_account() {
  # shellcheck disable=SC2012,SC2046
  set -- $(ls -dn "$job")
  uid=$3 gid=$4
  echo "$uid:$gid" >"${job%/jobs/*}/container-user"
  chown "$uid:$gid" "${job%/jobs/*}/container-user"
  image_home=$HOME has_account=
  while IFS=: read -r name _ number _ _ home _; do
    [ "$number" != "$uid" ] || has_account=yes
    case $LAUNCHER_IMAGE_USER in "$name" | "$number") [ "$HOME" != /root ] || image_home=$home ;; esac
  done </etc/passwd
  [ -n "$has_account" ] || echo "launcher-$uid:*:$uid:$gid::$node_home:/bin/sh" >>/etc/passwd
  grep -qs ":$gid:" /etc/group || echo "launcher-$gid:x:$gid:" >>/etc/group
  # Many images keep their Python in their own home.
  [ "$image_home" = "$node_home" ] || chmod a+rx "$image_home"
  echo "$image_home" >/etc/launcher-image-home
}

# Prints root's files in the home, one to a line. A name's own line breaks become \001.
files_of_root() { find "$HOME/" -xdev -user 0 -print0 | tr '\n\0' '\001\n'; }

[ "$purpose" = task ] || add_account
read -r job_image_home </etc/launcher-image-home
# The packages in the node's ~/.local were installed for another Python.
user_packages=/var/tmp/python
[ "$job_image_home" = "$node_home" ] || [ ! -d "$job_image_home/.local" ] || user_packages=$job_image_home/.local
export HOME="$node_home" PYTHONUSERBASE="${PYTHONUSERBASE:-$user_packages}" job_image_home
# These let git and tar treat the user's files as the user would, and Open MPI run under a rootless engine.
[ "$purpose" = task ] || export SUDO_UID="$uid" TAR_OPTIONS=--no-same-owner
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
# shellcheck disable=SC3045
ulimit -Sn "$(ulimit -Hn)" 2>/dev/null
cd "$HOME" || exit 1

script=$(head -c "$size")
[ "$(printf %s "$script" | wc -c)" -eq "$size" ] || exit 143 # The task was stopped while it started.
exec 3<&0 </dev/null 4>&2 2>/dev/null
(
  # If this process is signalled, the launcher can reach all the others too. A second signal may cut a save short.
  was_signalled=
  trap 'was_signalled=yes' TERM
  read -r _ <&3
  [ -n "$was_signalled" ] || kill -s TERM -- -1
  sleep "$GRACE_SECONDS"
  kill -s KILL -- -1
) >/dev/null 4>&- &

# What the setup makes in the home belongs to the user, also if it fails. The files' times cannot tell which those are:
# an unpacked file keeps its own, and BusyBox compares whole seconds.
gives_files=
if [ "$purpose" = setup ] && [ "$uid" -ne 0 ]; then
  earlier=$(files_of_root) || exit 143 # The task was stopped, and with half a list root would lose its own files.
  gives_files=yes
fi

# shellcheck disable=SC2016
printf %s "$script" | "$(command -v bash || echo sh)" -c 'eval "$(cat)"' 2>&4 3<&- 4>&-
code=$?

kill -s KILL -- -1
if [ "$gives_files" ]; then
  export LC_ALL=C
  { printf '%s\n' "$earlier" "$earlier" && files_of_root; } | sort | uniq -u | tr '\n\001' '\0\n' |
    xargs -0 -r chown -h "$uid:$gid"
fi
exit "$code"
