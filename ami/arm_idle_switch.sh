# shellcheck shell=sh disable=SC2154
# The end of the user data, which cloud-init runs as root early in every boot.
# The lines ahead of it set `switch` to the text of idle_switch.sh, and `login`, `idle_seconds`, `deadline` and `kind`.

# Under /run, so that an image made of this node does not inherit the switch.
folder=/run/launcher-idle-switch
mkdir -p "$folder" && chmod 755 "$folder" && printf '%s\n' "$switch" >"$folder/switch.sh" || exit 1
node=${INSTANCE_ID:-$(cat /var/lib/cloud/data/instance-id)}
set -- /bin/sh "$folder/switch.sh" "$node" "$idle_seconds" "$deadline" "$kind"

if [ -d /run/systemd/system ]; then
  # Lingering lets tasks outlive the login that starts them. logind may not be up yet to be asked.
  mkdir -p /var/lib/systemd/linger && touch "/var/lib/systemd/linger/$login"
  systemd-run --no-block --unit=launcher-idle-switch --property=Restart=always "$@" && exit
fi
setsid "$@" </dev/null >/dev/null 2>&1 &
