# shellcheck shell=sh disable=SC2154
# Sourced by run_command.sh for --run_on=first. It lets the workers log in to each other, and returns only on the first.
#
# Each worker's task runs an SSH server of its own, which accepts only the job's key. So the ranks that come in are
# children of that task: they have its environment and its container, and are stopped with it.
job=${0%/*}
link=/tmp/launcher-${job##*/}
own=$link/ssh
addresses=$(cut -d ' ' -f 1 "$LAUNCHER_HOSTFILE" | tr '\n' ' ')
key=$LAUNCHER_PEER_KEY public_key=$LAUNCHER_PEER_PUBLIC_KEY port=$LAUNCHER_PEER_PORT subnet=$LAUNCHER_PEER_SUBNET
unset LAUNCHER_PEER_KEY LAUNCHER_PEER_PUBLIC_KEY LAUNCHER_PEER_PORT LAUNCHER_PEER_SUBNET

if ! ssh=$(command -v ssh) || ! sshd=$(PATH=$PATH:/usr/sbin:/usr/local/sbin command -v sshd); then
  echo "--run_on=first needs OpenSSH's ssh and sshd. Install openssh-client and openssh-server in the image." >&2
  exit 127
fi

# The first worker hands its own paths to all ranks, as in `train.py --output $LAUNCHER_CHECKPOINT_DIR`.
# A path with the node's id in it is therefore reached through a link that has the same name on every node.
use_common_paths() {
  node=${job%/jobs/*}
  for name in LAUNCHER_CHECKPOINT_DIR LAUNCHER_DATA_DIR LAUNCHER_HOSTFILE NCCL_DEBUG_FILE PYTHONPATH; do
    path=$(printenv "$name")
    case $path in
      "$job"/*) export "$name=$link${path#"$job"}" ;;
      */"${node##*/}"/*) ln -s "${path%/*}" "$own/$name" && export "$name=$own/$name/${path##*/}" ;;
    esac
  done
}

# Open MPI tries every interface, and hangs on one like Docker's, which has the same address on every node.
# It refuses two choices of interfaces at once, so this one gives way to one in its flags, variables or files.
wrap_mpirun() {
  for name in mpirun mpiexec; do
    command -v "$name" >/dev/null || continue
    cat >"$own/mpi/$name" <<EOF
#!/bin/sh
PATH=\$(printf %s "\$PATH" | sed 's|$own/mpi:||g')
case "\$* \$(env) \$(ompi_info --all --parsable 2>/dev/null | grep '_tcp_if_..clude:source:file')" in
  *_if_include* | *_if_exclude*) ;;
  *) export OMPI_MCA_btl_tcp_if_include=$subnet OMPI_MCA_oob_tcp_if_include=$subnet PRTE_MCA_if_include=$subnet ;;
esac
exec $name "\$@"
EOF
    chmod 755 "$own/mpi/$name"
  done
}

# PID: the process that holds the key. Other hosts are reached as they would be without this file.
write_client_config() {
  echo "launcher-job $public_key" >"$own/known_hosts"
  cat >"$own/config" <<EOF
Host $addresses
  Port $port
  IdentityFile /proc/$1/fd/3
  IdentitiesOnly yes
  HostKeyAlias launcher-job
  UserKnownHostsFile $own/known_hosts
  StrictHostKeyChecking yes
  BatchMode yes
  ConnectTimeout 60
  ServerAliveInterval 30
  ServerAliveCountMax 10
Host * $(echo " $addresses" | sed 's/ \([^ ]\)/ !\1/g')
  Include ~/.ssh/config /etc/ssh/ssh_config
EOF
}

# Prints the script that gives a login this task's environment and folder.
# shellcheck disable=SC2016
print_session_script() {
  echo 'set -- "${SSH_ORIGINAL_COMMAND:-exec sh}"'
  (export LAUNCHER_PEER_LOGIN="$job/" && export -p)
  printf "cd '%s' || exit\n" "$(pwd | sed "s/'/'\\\\''/g")"
  echo 'if command -v bash >/dev/null; then exec bash --norc -c "$1"; else exec sh -c "$1"; fi'
}

# Ends the processes that came in over SSH. They outlive the server, and a launcher may not be there to stop them.
# shellcheck disable=SC2086
stop_ranks() {
  for signal in TERM 0 0 0 0 KILL; do
    ranks=$(grep -lsF "LAUNCHER_PEER_LOGIN=$job/" /proc/[0-9]*/environ | cut -d / -f 3)
    [ -n "$ranks" ] || return 0
    kill -s "$signal" $ranks 2>/dev/null
    sleep 1
  done
}

# Runs the server until the first worker's command has ended.
serve() (
  # The key and the variables are kept in files that have no name. They end with this shell, however that ends.
  key_file=$(mktemp -p /dev/shm 2>/dev/null || mktemp) && exec 3>"$key_file" && rm "$key_file" || exit
  session_file=$(mktemp -p /dev/shm 2>/dev/null || mktemp) && exec 4>"$session_file" && rm "$session_file" || exit
  printf '%s\n' "$key" >&3
  print_session_script >&4
  read -r holder _ </proc/self/stat
  write_client_config "$holder"
  echo "restrict,pty $public_key" >"$own/authorized_keys"
  [ "$(id -u)" -ne 0 ] || mkdir -p /run/sshd
  # The answers to ClientAlive are what the idle switch takes for use. Without any, the first worker has gone.
  "$sshd" -D -f /dev/null -E "$own/sshd.log" -h "/proc/$holder/fd/3" -o "ListenAddress $address:$port" \
    -o "PidFile $own/sshd.pid" -o "AuthorizedKeysFile $own/authorized_keys" -o 'AuthenticationMethods publickey' \
    -o 'StrictModes no' -o 'MaxStartups 1000' -o 'ClientAliveInterval 5' -o 'ClientAliveCountMax 60' \
    -o "ForceCommand exec sh /proc/$holder/fd/4" && stop_ranks 2>/dev/null && exit
  echo "The job's SSH server has failed:" >&2
  tail -n 5 "$own/sshd.log" >&2
  exit 1
)

# Holds a login on every worker for as long as this task lives. So the servers end with it, also without a launcher.
hold_servers() {
  while kill -0 $$ 2>/dev/null; do sleep 1; done | {
    exec 5<&0
    for peer in $addresses; do
      "$ssh" -F "$own/config" "$peer" "cat; kill \$(cat $own/sshd.pid)" <&5 >>"$own/ssh.log" 2>&1 &
    done
  }
}

ln -sfT "$job" "$link" && rm -rf "$own" && (umask 077 && mkdir "$own" "$own/bin" "$own/mpi") || exit
use_common_paths
printf '#!/bin/sh\nexec "%s" -F %s "$@"\n' "$ssh" "$own/config" >"$own/bin/ssh" && chmod 755 "$own/bin/ssh"
[ -z "$subnet" ] || wrap_mpirun
export PATH="$own/mpi:$own/bin:$PATH" PDSH_RCMD_TYPE="${PDSH_RCMD_TYPE:-ssh}"
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1

if [ "$NODE_RANK" -ne 0 ]; then
  echo "The ranks of this worker are started by worker/0, whose log has their output."
  serve
  exit
fi
# In a subshell, so that the command inherits no children to wait for.
(
  serve &
  until [ -s "$own/sshd.pid" ]; do
    kill -0 $! 2>/dev/null || exit 1
    sleep 0.1
  done
  hold_servers 2>/dev/null & # Or the shell adds "Terminated" to the log when the job is stopped.
) || exit
