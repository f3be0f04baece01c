# PID 1 of a node: init.sh FOLDER HOST_NAME ADDRESS memory|disk CGROUP_MOUNT_OPTION...
# Makes the node's own view of the machine, prints its pid as the host sees it, and lives until its input ends.
set -eu
folder=$1 name=$2 address=$3 storage=$4
shift 4

read -r host_pid _ </proc/self/stat
mount -n -t proc proc /proc
mount -n --make-rshared /  # the kubelet wants it; unshare has already cut the ties to the host's mounts

mount -n -t tmpfs -o mode=755 tmpfs /run
mount -n -t tmpfs -o mode=755 tmpfs /var/log
if [ "$storage" = disk ]; then
  mkdir "$folder/disk"
  mount -n --bind "$folder/disk" /var/lib
else
  mount -n -t tmpfs -o mode=755 tmpfs /var/lib
fi

umount -n -R /sys
mount -n -t sysfs sysfs /sys
mount -n -t tmpfs -o mode=755 tmpfs /sys/fs/cgroup
for option; do
  hierarchy=${option#name=}
  mkdir "/sys/fs/cgroup/$hierarchy"
  case $option in
    name=*) option=none,$option ;;
    *,*) for alias in $(echo "$option" | tr , ' '); do ln -s "$hierarchy" "/sys/fs/cgroup/$alias"; done ;;
  esac
  mount -n -t cgroup -o "$option" cgroup "/sys/fs/cgroup/$hierarchy"
done

echo "$name" >/proc/sys/kernel/hostname
# These belong to the whole machine. Lock them, and show the kubelet the values that it insists on.
for tree in vm kernel fs; do mount -n --bind -o ro "/proc/sys/$tree" "/proc/sys/$tree"; done
pretend() {
  stand_in=/run/sysctl-${1##*/}
  echo "$2" >"$stand_in"
  mount -n --bind "$stand_in" "/proc/sys/$1"
}
pretend vm/overcommit_memory 1
pretend vm/panic_on_oom 0
pretend kernel/panic 10
pretend kernel/panic_on_oops 1
pretend kernel/keys/root_maxkeys 1000000
pretend kernel/keys/root_maxbytes 25000000

ip -batch - <<END
link set lo up
link add eth0 type bridge
address add $address/24 dev eth0
link set eth0 up
END

echo "$host_pid"
exec env --ignore-signal=CHLD cat >/dev/null  # with SIGCHLD ignored, the kernel reaps orphans
