#!/bin/bash
# Usage: rxe-vm.sh COMMAND...
# Runs COMMAND as root in an emulated guest that has two Soft-RoCE rails, and
# exits with its status (124: timed out, 125: the guest or its set-up failed).
#
#   rxe_a0 on a0 (192.0.2.1)    <--> rxe_b0 on b0 (192.0.2.2)
#   rxe_a1 on a1 (198.51.100.1) <--> rxe_b1 on b1 (198.51.100.2)
#
# The guest has no NIC and no stdin. It sees the host's files; writes under the
# current directory reach the host, all others are thrown away.
# Needs (Debian 12, x86-64, after apt-get update): qemu-system-x86 busybox-static
#   kmod iproute2 xz-utils ibverbs-providers
# Settings: RXE_VM_KERNEL (package), RXE_VM_CPUS, RXE_VM_MEM, RXE_VM_TIMEOUT (s)
set -Eeuo pipefail
[ $# -gt 0 ] || { echo "usage: $0 COMMAND..." >&2; exit 125; }
case $(pwd -P) in /|/etc) echo "rxe-vm: will not share $PWD writable" >&2; exit 125; esac
kernel=${RXE_VM_KERNEL:-linux-image-amd64}
cache=${XDG_CACHE_HOME:-$HOME/.cache}/rxe-vm/$kernel-$(sha256sum <"$0" | cut -c1-12)
job=$(mktemp -d)
trap 'kill $(jobs -p) 2>/dev/null || :; rm -rf "$job"' EXIT
trap 'exit 125' ERR

# Unpack (never install) Debian's kernel; put the modules we need in an initramfs.
build() (
  cd "$job"
  pkg=$(apt-cache depends "$kernel" | awk '/Depends: linux-image-/ {print $2}')
  apt-get -qq -o APT::Sandbox::User="$(id -un)" download "${pkg:-$kernel}"
  dpkg -x ./*.deb k
  [ -d k/lib ] || ln -s usr/lib k/lib
  version=$(ls k/lib/modules)
  depmod -b k "$version"
  mkdir -p rd/{bin,mod,host,rw,new}
  cp /bin/busybox rd/bin/
  # crc32_generic: rxe asks for it at run time, so depmod does not list it.
  modprobe -d k -S "$version" -C /dev/null -aD virtio_pci virtio_console 9pnet_virtio \
    9p overlay crc32_generic rdma_rxe veth sch_netem |
    awk '$1 == "insmod" && !seen[$2]++ {print $2, 100 + NR}' |
    while read -r ko n; do xz -dcf "$ko" >"rd/mod/$n.ko"; done
  cat >rd/init <<'INIT'
#!/bin/busybox sh
set -e
/bin/busybox --install -s /bin
for ko in /mod/*; do insmod "$ko"; done
p9="-t 9p -o trans=virtio,version=9p2000.L,msize=512000"
mount $p9,ro,cache=loose host /host
mount -t tmpfs rw /rw; mkdir /rw/upper /rw/work
mount -t overlay -o lowerdir=/host,upperdir=/rw/upper,workdir=/rw/work root /new
cd /new
mount -t proc proc proc; mount -t sysfs sys sys; mount -t devtmpfs dev dev
mkdir dev/shm dev/pts dev/job; ln -s /proc/self/fd dev/fd
ln -s fd/0 dev/stdin; ln -s fd/1 dev/stdout; ln -s fd/2 dev/stderr
mount -t tmpfs shm dev/shm; mount -t devpts pts dev/pts; mount $p9 job dev/job
mount $p9,cache=mmap cwd "/new$(cat dev/job/cwd)"
ip link set lo up
exec switch_root /new /bin/bash /dev/job/run
INIT
  chmod +x rd/init
  (cd rd && find . | busybox cpio -o -H newc 2>/dev/null) >"$cache/initrd"
  cp "k/boot/vmlinuz-$version" "$cache/vmlinuz.new"
  mv "$cache/vmlinuz.new" "$cache/vmlinuz"   # last: marks the cache complete
  rm -rf k rd ./*.deb
)
mkdir -p "$cache"
{ flock 9; [ -e "$cache/vmlinuz" ] || build >&2; } 9>"$cache/lock"

# What the guest runs as PID 1, once the host's files are its root.
pwd -P >"$job/cwd"
{
  cat <<'GUEST'
set -e
export PATH=/usr/sbin:/usr/bin:/sbin:/bin
echo "127.0.0.1 localhost $HOSTNAME" >/etc/hosts; : >/etc/resolv.conf
subnets=(192.0.2 198.51.100)
for rail in 0 1; do
  ip link add a$rail mtu 9000 type veth peer name b$rail mtu 9000
  host=1
  for end in a$rail b$rail; do
    # Both ends share a network namespace, so each must accept a local source.
    echo 1 >/proc/sys/net/ipv4/conf/$end/accept_local
    ip addr add ${subnets[rail]}.$((host++))/24 dev $end
    ip link set $end up
  done
  for end in a$rail b$rail; do rdma link add rxe_$end type rxe netdev $end; done
done
ulimit -l unlimited -n 65536
cd "$(</dev/job/cwd)"
for p in /sys/class/virtio-ports/*; do ln -s "/dev/${p##*/}" "/dev/port-$(<"$p/name")"; done
set +e
GUEST
  # Only these variables are passed on; for others, use `rxe-vm.sh env A=B ...`.
  for v in PATH HOME LANG CI VIRTUAL_ENV PYTHONPATH LD_LIBRARY_PATH; do
    [ -z "${!v:-}" ] || printf 'export %s=%q\n' "$v" "${!v}"
  done
  # Pipes let COMMAND reopen /dev/stdout, which a virtio port does not allow.
  echo 'exec 3> >(exec /bin/cat >/dev/port-out); o=$!; exec 4> >(exec /bin/cat >/dev/port-err 3>&-); e=$!'
  echo "(exec $(printf '%q ' "$@")) </dev/null >&3 2>&4 3>&- 4>&-; echo \$? >/dev/job/status"
  # Drain the output (2 s at most, if COMMAND left children), then power off.
  echo 'exec 3>&- 4>&-; /bin/sleep 2 & s=$!'
  echo 'while [ -e /proc/$s ] && [ -e /proc/$o -o -e /proc/$e ]; do /bin/sleep 0.05; done'
  echo '/bin/busybox poweroff -f'
} >"$job/run"

mkfifo "$job/out" "$job/err"
cat "$job/out" & cat "$job/err" >&2 &
share=security_model=none,multidevs=remap
timeout "${RXE_VM_TIMEOUT:-1800}" qemu-system-x86_64 -accel tcg -cpu max \
  -smp "${RXE_VM_CPUS:-1}" -m "${RXE_VM_MEM:-2G}" -nodefaults -nic none -display none -no-reboot \
  -kernel "$cache/vmlinuz" -initrd "$cache/initrd" -serial "file:$job/console" \
  -append "console=ttyS0 quiet panic=-1 mitigations=off cryptomgr.notests hostname=rxe-vm" \
  -virtfs "local,path=/,mount_tag=host,readonly=on,$share" \
  -virtfs "local,path=${PWD//,/,,},mount_tag=cwd,$share" \
  -virtfs "local,path=$job,mount_tag=job,$share" -device virtio-serial \
  -chardev "file,id=out,path=$job/out" -device virtserialport,chardev=out,name=out \
  -chardev "file,id=err,path=$job/err" -device virtserialport,chardev=err,name=err </dev/null &
rc=0; wait $! || rc=$?
if [ -s "$job/status" ]; then wait; exit "$(<"$job/status")"; fi
echo "rxe-vm: the guest did not finish (qemu status $rc); its console:" >&2
tail -n 40 "$job/console" >&2
exit $((rc == 124 ? 124 : 125))
