# shellcheck shell=sh
# Takes from a builder all that the machines which boot its image must not inherit. Nobody can log in afterwards.
set -eu
rm -rf "$HOME/.launcher-node" "$HOME/.bash_history"
# Without its state, cloud-init takes the next boot for a first one: it makes host keys and fetches the key pair.
if command -v cloud-init >/dev/null; then sudo -n cloud-init clean --logs; fi
sudo -n sh -ec '
  rm -f /etc/ssh/ssh_host_* /root/.ssh/authorized_keys
  if [ -s /etc/machine-id ]; then : >/etc/machine-id; fi'
rm -f "$HOME/.ssh/authorized_keys"
sync
