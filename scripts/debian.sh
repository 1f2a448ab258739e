# shellcheck shell=bash
# Sourced after venv.sh, as root. `install_debian` gets qemu and podman, and makes what they run in .venv/debian:
#   base.tar     a minimal Debian, which takes the place of the Dockerfile's base image
#   packages/    with wheels/, what an image's setup installs, for a network with no route out
#   disk.img     the same Debian with systemd, cloud-init and sshd, which boots from vmlinuz and initrd.img
#   registry/    an unpacked container registry

# shellcheck disable=SC2154
debian=$venv/debian
tree=$debian/tree

install_debian() {
  local stamp
  stamp=$(cat "$root"/{scripts/debian.sh,ami/constraints.txt,ami/uv_install.py,ami/Dockerfile} | cksum)
  [ "$(cat "$debian/complete" 2>/dev/null)" != "$stamp" ] || return 0
  echo "Installing qemu and podman, and making a Debian for them. This takes a few minutes. See $venv/debian.log" >&2
  rm -rf "$debian"
  mkdir -p "$debian"/{packages,registry}
  {
    install_engines
    make_base
    make_mirror
    make_disk
  } >"$venv/debian.log" 2>&1
  rm -rf "$tree"
  echo "$stamp" >"$debian/complete"
}

# With processes and mounts of its own, so that nothing that a package starts or mounts is left behind.
in_tree() {
  unshare --pid --fork --mount-proc="$tree/proc" chroot "$tree" \
    env -i PATH=/usr/sbin:/usr/bin DEBIAN_FRONTEND=noninteractive "$@"
}

install_engines() {
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
    apt-utils debootstrap e2fsprogs git iproute2 podman qemu-system-x86 qemu-utils runc
  # Only unpacked, so that no daemon starts.
  (cd "$debian/registry" && apt-get download -qq docker-registry && dpkg -x ./*.deb . && rm ./*.deb)
}

make_base() {
  debootstrap --variant=minbase bookworm "$tree"
  in_tree apt-get clean
  echo force-unsafe-io >"$tree/etc/dpkg/dpkg.cfg.d/unsafe-io"
  printf '#!/bin/sh\nexit 101\n' >"$tree/usr/sbin/policy-rc.d"
  chmod 755 "$tree/usr/sbin/policy-rc.d"
  tar -C "$tree" --exclude='./var/lib/apt/lists/*_*' --exclude=./etc/apt/sources.list -cf "$debian/base.tar" .
}

make_mirror() {
  local packages pip=(python -m pip download --python-version=3.11 --only-binary=:all: --dest="$debian/wheels")
  read -ra packages < <(sed -n 's/.*--no-install-recommends \(.*\) \\$/\1/p' "$root/ami/Dockerfile")
  in_tree apt-get update
  # With what they recommend, which ami/setup.sh does not leave out.
  in_tree apt-get install -y --download-only "${packages[@]}"
  cp "$tree"/var/cache/apt/archives/*.deb "$debian/packages"
  (cd "$debian/packages" && apt-ftparchive packages . >Packages)
  pip+=(--constraint="$root/ami/constraints.txt")
  "${pip[@]}" "$(sed -n 's/^tensorflow==/tensorflow-cpu==/p' "$root/ami/constraints.txt")" boto3 pillow
  "${pip[@]}" --no-deps tf-keras "$(grep -o 'uv==[0-9.]*' "$root/ami/uv_install.py")"
}

make_disk() {
  # What Ubuntu's server image has too. python3-venv is left for ami/setup.sh to install.
  in_tree apt-get install -y --no-install-recommends cloud-init dbus git iproute2 libpam-systemd \
    linux-image-cloud-amd64 needrestart openssh-server procps python3-cffi-backend sudo systemd-sysv udev \
    unattended-upgrades
  in_tree apt-get clean
  rm -f "$tree"/{usr/sbin/policy-rc.d,etc/resolv.conf,etc/hostname,etc/ssh/ssh_host_*,var/lib/dbus/machine-id}
  rm -f "$tree"/var/lib/apt/lists/*_*
  : >"$tree/etc/machine-id"
  mv "$tree"/boot/vmlinuz-* "$debian/vmlinuz"
  mv "$tree"/boot/initrd.img-* "$debian/initrd.img"
  mkfs.ext4 -q -d "$tree" "$debian/disk.img" 4G
}
