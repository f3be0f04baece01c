# Becomes a real system manager, as PID 1 of its own PID and mount namespaces.
# It sees a copy-on-write /etc, its own /dev, and none of the machine's units but the journal's.
set -eu
own=/run/private-systemd
mkdir -p $own/etc $own/work $own/units $own/dev $own/sysctl

mount -n --rbind /proc/sys $own/sysctl  # as the node has locked it
mount -n -t proc proc /proc
mount -n --rbind $own/sysctl /proc/sys
mount -n -o remount,bind,ro /proc/sys
mount -n -o remount,bind,ro /sys

# The node has v1 cgroups of its own, and none in the v2 hierarchy: there systemd would use the machine's.
mkdir /sys/fs/cgroup/unified
mount -n -t tmpfs -o ro tmpfs /sys/fs/cgroup/unified
mount -n -o remount,bind,ro /sys/fs/cgroup

mount -n -t overlay -o lowerdir=/etc,upperdir=$own/etc,workdir=$own/work overlay /etc
mount -n -t tmpfs -o mode=755 tmpfs /etc/systemd
mkdir /etc/systemd/system
rm -rf /etc/criproxy /etc/default/kubelet /etc/hostname /etc/machine-id
uname -n >/etc/hostname
tr -d - </proc/sys/kernel/random/uuid >/etc/machine-id
printf '[Journal]\nStorage=volatile\nReadKMsg=no\nAudit=\nRateLimitBurst=0\n' >/etc/systemd/journald.conf

cp /lib/systemd/system/systemd-journald.socket /lib/systemd/system/systemd-journald.service $own/units
for target in sysinit basic sockets shutdown; do
  printf '[Unit]\nDefaultDependencies=no\n' >$own/units/$target.target
done
printf '[Unit]\nWants=systemd-journald.service\n' >$own/units/multi-user.target
mount -n --bind $own/units /lib/systemd/system
for hidden in /lib/systemd/system-generators /lib/systemd/system-environment-generators /usr/local/lib/systemd; do
  [ ! -d $hidden ] || mount -n -t tmpfs tmpfs $hidden
done

mount -n -t tmpfs -o mode=755 tmpfs $own/dev
cp -a /dev/null /dev/zero /dev/full /dev/random /dev/urandom /dev/tty $own/dev
cp -a /dev/null $own/dev/kmsg
cp -a /dev/null $own/dev/console
ln -s pts/ptmx $own/dev/ptmx
mount -n --move $own/dev /dev

exec env -i container=other /lib/systemd/systemd --system --unit=multi-user.target --log-target=journal
