#!/usr/bin/env bash
# Boots systemd as PID 1 of a throwaway copy of this machine: boot.sh SCRATCH CGROUP
#
# The root is an overlay whose changes go to memory. It has no devices but FUSE, no network, no
# writable kernel settings, and no units but the few below. Only SCRATCH is shared.
set -euo pipefail
scratch=$1 cgroup=$2 root=$1/root

unit() { printf '%s\n' '[Unit]' DefaultDependencies=no "${@:2}" >"$root/lib/systemd/system/$1"; }

install_machine() {
    mkdir "$root" "$scratch/layers" "$scratch/state"
    mount -t tmpfs layers "$scratch/layers"
    mkdir "$scratch/layers/upper" "$scratch/layers/work"
    mount -t overlay root -o "lowerdir=/,upperdir=$scratch/layers/upper,workdir=$scratch/layers/work" "$root"
    rm -rf "${root:?}"/{etc,lib,usr/local/lib}/systemd/{system,user,system-generators,user-generators} "$root/var/log/journal"
    mkdir -p "$root"/{etc,lib}/systemd/{system,user} "$root/var/lib/overlayctl" "$root$scratch"
    cp /usr/lib/systemd/user/{basic,default,exit,paths,shutdown,sockets,timers}.target \
        /usr/lib/systemd/user/systemd-exit.service "$root/usr/lib/systemd/user"
    sed -i "s|^nobody:.*|nobody:x:65534:65534::$scratch/home:/bin/bash|" "$root/etc/passwd"
    for target in timers shutdown umount remote-fs-pre remote-fs; do unit $target.target; done
    unit sysinit.target {Wants,After}=systemd-journald.service
    unit basic.target {Requires,After}=sysinit.target {Conflicts,Before}=shutdown.target
    unit network-online.target After=basic.target
    unit multi-user.target {Requires,After}=basic.target 'Wants=timers.target remote-fs.target systemd-user-sessions.service'
    # Logins wait for this one. It notes what they would have found.
    unit systemd-user-sessions.service '[Service]' Type=oneshot RemainAfterExit=yes \
        "ExecStart=/bin/sh -c 'findmnt -no FSTYPE -T $scratch/home >/run/home-at-login'"
    echo 'nobody ALL=(root) NOPASSWD: ALL' >"$root/etc/sudoers.d/nobody"
    unit systemd-journald.socket '[Socket]' ListenDatagram=/run/systemd/journal/socket \
        ListenStream=/run/systemd/journal/stdout PassCredentials=yes
    unit systemd-journald.service Requires=systemd-journald.socket After=systemd-journald.socket '[Service]' \
        Type=notify ExecStart=/lib/systemd/systemd-journald StandardOutput=null
    # What logind starts at a login.
    unit login.service '[Service]' Type=notify User=nobody Delegate=yes KillMode=mixed RuntimeDirectory=user/65534 \
        "Environment=HOME=$scratch/home XDG_RUNTIME_DIR=/run/user/65534" 'ExecStart=/lib/systemd/systemd --user'
}

if [ $$ -ne 1 ]; then
    [ -d "$root" ] || install_machine
    echo $$ >"$cgroup/cgroup.procs"
    exec unshare --pid --fork --kill-child unshare --mount --cgroup --net --uts --ipc bash "$0" "$@"
fi

cd "$root"
mount --bind "$scratch" ".$scratch"
mount --bind "$scratch/state" var/lib/overlayctl
mount -t proc proc proc
mount --bind -o ro proc/sys proc/sys
mount -t sysfs -o ro sys sys
mount -t cgroup2 cgroup sys/fs/cgroup
for dir in dev run; do mount -t tmpfs -o mode=755 $dir $dir; done
cp -a /dev/{null,zero,random,urandom,fuse} dev
mkdir -p old
pivot_root . old
umount --lazy /old
mount --make-rshared /
exec env -i container=test setpriv --bounding-set=-sys_time,-sys_module,-sys_rawio,-audit_control \
    /lib/systemd/systemd --unit=multi-user.target
