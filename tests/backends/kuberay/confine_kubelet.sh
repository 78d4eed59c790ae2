#!/usr/bin/env bash
# usage: confine_kubelet.sh CGROUP... -- KUBELET...    (on a test host, in the node's folder)
# Runs containerd and the kubelet where they see only those cgroups, and can change no kernel setting.
set -euo pipefail

if [ "$1" != -- ]; then
  while [ "$1" != -- ]; do
    echo $$ >"$1/cgroup.procs"
    shift
  done
  exec unshare --cgroup --mount --ipc bash "$0" "$@"
fi
shift

umount --recursive /sys/fs/cgroup
mount -t sysfs -o ro sysfs /sys
mount -t tmpfs cgroups /sys/fs/cgroup
for controller in $(cut -d: -f2 /proc/self/cgroup); do
  options=$controller
  [[ $controller != name=* ]] || options=none,$controller
  mount --mkdir -t cgroup -o "$options" cgroup "/sys/fs/cgroup/${controller#name=}"
done

# Only the test host's own network settings stay writable.
mount --bind /proc/sys /proc/sys
mount --bind /proc/sys/net /proc/sys/net
mount -o remount,bind,ro /proc/sys
# The kubelet does not start unless it reads these values, or can write them.
pretend() {
  echo "$2" >"sysctl-${1##*/}"
  mount --bind -o ro "sysctl-${1##*/}" "/proc/sys/$1"
}
pretend kernel/keys/root_maxbytes 25000000
pretend kernel/keys/root_maxkeys 1000000
pretend kernel/panic 10
pretend kernel/panic_on_oops 1
pretend vm/overcommit_memory 1
pretend vm/panic_on_oom 0
mount --bind /dev/null /dev/kmsg
mount --bind lib /var/lib
mount --bind log /var/log
mount --make-rshared /

containerd --config containerd.toml >containerd.log 2>&1 &
until ctr version >/dev/null 2>&1; do
  kill -0 $!
  sleep 0.2
done
for image in image-*.tar; do
  ctr --namespace k8s.io images import "$image"
done
exec "$@"
