#!/usr/bin/env bash
# with_softroce.sh COMMAND [ARG...]: runs the command as root, in the current directory, in a QEMU
# guest that boots a Debian kernel with two Soft-RoCE devices:
#
#   rxe0 on veth0 (192.0.2.1)  <-->  rxe1 on veth1 (192.0.2.2), both with GID index 1
#
# The guest has no other network. It sees the host's files, and its writes are lost. The command
# gets PATH, HOME and SOFTROCE_GUEST=1; for more, run `env NAME=VALUE COMMAND`. Its output and
# status come back. The status is 124 after the time limit, and 125 if the guest could not run.
#
#   SOFTROCE_SUITE    The kernel's Debian suite: trixie-backports, which has on-demand paging.
#   SOFTROCE_TIMEOUT  300 seconds.
#   SOFTROCE_CPUS     2.
#   SOFTROCE_MEMORY   2G.
#   SOFTROCE_ACCEL    tcg, which works inside a virtual machine too, or kvm.
#
# with_softroce.sh --can-get-kernel: succeeds if the kernel is cached or apt knows where to get it.
set -Eeuo pipefail

readonly timed_out=124 no_result=125
readonly suite=${SOFTROCE_SUITE:-trixie-backports}
readonly timeout_s=${SOFTROCE_TIMEOUT:-300}
# Delete it to get a newer kernel.
readonly cache=${XDG_CACHE_HOME:-$HOME/.cache}/with-softroce/$suite
readonly command_path=$PATH
PATH=$PATH:/usr/sbin:/sbin

fail() {
  echo "with_softroce.sh: $1" >&2
  exit "${2:-$no_result}"
}

require_host() {
  [[ $(uname -m) == x86_64 ]] || fail "the guest runs this machine's programs, so it must be x86-64"
  local missing=() each
  for each in qemu-system-x86:qemu-system-x86_64 cpio:cpio kmod:modprobe iproute2:rdma \
    xz-utils:unxz; do
    command -v "${each#*:}" >/dev/null || missing+=("${each%:*}")
  done
  if [[ ! -x /bin/busybox ]] || ldd /bin/busybox &>/dev/null; then
    missing+=(busybox-static)
  fi
  [[ -e /etc/libibverbs.d/rxe.driver ]] || missing+=(ibverbs-providers)
  ((${#missing[@]} == 0)) ||
    fail "these Debian packages are missing: ${missing[*]}; run scripts/install_packages.sh rdma"
}

debian_mirror() {
  # shellcheck disable=SC2016 # apt expands this, not the shell.
  apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' 2>/dev/null | sed -n 1p || true
}

can_get_kernel() { [[ -e $cache/vmlinuz || -n $(debian_mirror) ]]; }

# Uses apt's mirror but a private state, so it needs no root and changes nothing on the host.
# Unpacks into ./root.
download_kernel() {
  local keyring=/usr/share/keyrings/debian-archive-keyring.gpg image parts deb
  local apt=(-qq -o Dir::Etc::SourceList="$PWD/kernel.list" -o Dir::Etc::SourceParts=-
    -o Dir::Cache="$PWD" -o Dir::State::Lists="$PWD/lists" -o Dir::State::status=/dev/null
    -o APT::Sandbox::User="$(id -un)")
  mkdir -p lists/partial
  echo "deb [signed-by=$keyring] $(debian_mirror) $suite main" >kernel.list
  apt-get "${apt[@]}" --error-on=any update ||
    fail "cannot list Debian's suite '$suite'; check SOFTROCE_SUITE, the network and $keyring"
  image=$(apt-cache "${apt[@]}" depends linux-image-amd64 | grep -om1 'linux-image-[0-9].*') ||
    fail "Debian's suite '$suite' has no kernel; set SOFTROCE_SUITE to another"
  # A newer image only depends on the packages that hold the files.
  mapfile -t parts < <(apt-cache "${apt[@]}" depends "$image" |
    grep -oE 'linux-(base|binary|modules)-[0-9].*' || true)
  apt-get "${apt[@]}" download "$image" "${parts[@]}"
  for deb in *.deb; do
    dpkg -x "$deb" root
  done
}

fetch_kernel() (
  can_get_kernel || fail "there is no kernel in $cache, and apt knows no Debian mirror to get one \
from; on Debian, run apt-get update"
  echo "Fetching the kernel of Debian $suite into $cache"
  mkdir "$run/apt"
  cd "$run/apt"
  download_kernel
  [[ -d root/lib ]] || mv root/usr/lib root/lib
  rm -rf root/lib/modules/*/kernel/{sound,drivers/{gpu,iio,media,scsi,usb,net/{ethernet,wireless}}}
  find root/lib/modules -name '*.ko.xz' -exec unxz {} + # Slow if left to the guest.
  depmod -b root "$(ls root/lib/modules)" 2>/dev/null
  rm -rf "$cache"
  mkdir "$cache"
  mv root/lib "$cache"
  # Last, since it marks the cache as complete.
  mv "$(find root "$cache" -type f -name 'vmlinuz*' -print -quit)" "$cache/vmlinuz"
)

# The first stage mounts the host's root under an overlay in memory, and enters it.
write_initrd() {
  local order=10 module
  mkdir -p "$run"/initrd/{host,rw,guest}
  cp /bin/busybox "$run/initrd"
  modprobe -d "$cache" -S "$(ls "$cache/lib/modules")" -C /dev/null --show-depends \
    -a virtio_pci 9pnet_virtio 9p overlay |
    awk '$1 == "insmod" && !seen[$2]++ { print $2 }' >"$run/modules"
  while read -r module; do
    cp "$module" "$run/initrd/$((order++)).ko"
  done <"$run/modules"
  cat >"$run/initrd/init" <<'EOF'
#!/busybox sh
set -e
for module in /*.ko; do /busybox insmod $module; done
mount="/busybox mount -t" p9=trans=virtio,version=9p2000.L,msize=512000
$mount 9p -o $p9,ro,cache=loose host /host
$mount tmpfs rw /rw
/busybox mkdir -p /rw/upper /rw/work
$mount overlay -o lowerdir=/host,upperdir=/rw/upper,workdir=/rw/work root /guest
$mount proc proc /guest/proc
$mount sysfs sys /guest/sys
$mount devtmpfs dev /guest/dev
$mount tmpfs run /guest/run
/busybox mkdir -p /guest/dev/shm /guest/dev/pts /guest/run/job /guest/lib/modules
$mount tmpfs shm /guest/dev/shm
$mount devpts pts /guest/dev/pts
$mount 9p -o $p9,ro,cache=loose modules /guest/lib/modules
$mount 9p -o $p9 job /guest/run/job
exec /busybox switch_root /guest /bin/bash /run/job/stage2
EOF
  chmod +x "$run/initrd/init"
  (cd "$run/initrd" && find . | cpio -o -H newc --quiet) >"$run/initrd.cpio"
}

# The second stage, on the host's programs, makes the devices, runs the command and powers off.
write_job() {
  mkdir "$run/job"
  touch "$run"/job/{stdout,stderr}
  cat >"$run/job/stage2" <<EOF
set -e
export PATH=/usr/sbin:/usr/bin:/sbin:/bin
ln -s /proc/self/fd /dev/fd
ln -s fd/0 /dev/stdin
ln -s fd/1 /dev/stdout
ln -s fd/2 /dev/stderr
ulimit -l unlimited -n 65536
modprobe -a veth rdma_rxe rdma_ucm
echo 1 >/proc/sys/net/ipv4/conf/all/accept_local # Both ends of the pair are this machine.
echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad
mount --bind /dev/null /proc/kallsyms # libfabric reads all of it, which takes seconds here.
ip link set lo up
ip link add veth0 mtu 9000 type veth peer name veth1 mtu 9000
for i in 0 1; do
  ip address add 192.0.2.\$((i + 1))/24 dev veth\$i
  ip link set veth\$i up
done
for i in 0 1; do rdma link add rxe\$i type rxe netdev veth\$i; done
cd ${PWD@Q}
status=0
env -i PATH=${command_path@Q} HOME=${HOME@Q} SOFTROCE_GUEST=1 ${*@Q} \\
  </dev/null >>/run/job/stdout 2>>/run/job/stderr || status=\$?
echo \$status >/run/job/status
/bin/busybox poweroff -nf
EOF
}

start_guest() {
  local share=security_model=none,multidevs=remap
  # Emulated, these are slower than what the guest does without them: copying with `rep movsb`,
  # five levels of page tables, and checksums by carry-less multiplication.
  local cpu=max,-erms,-la57,-pclmulqdq
  timeout -k 5 "$timeout_s" qemu-system-x86_64 -nodefaults -no-reboot -display none -nic none \
    -accel "${SOFTROCE_ACCEL:-tcg}" -cpu "$cpu" -smp "${SOFTROCE_CPUS:-2}" \
    -m "${SOFTROCE_MEMORY:-2G}" \
    -kernel "$cache/vmlinuz" -initrd "$run/initrd.cpio" -serial "file:$run/console" \
    -append "console=ttyS0 quiet panic=-1 mitigations=off cryptomgr.notests init_on_alloc=0" \
    -virtfs "local,mount_tag=host,path=/,readonly=on,$share" \
    -virtfs "local,mount_tag=modules,path=$cache/lib/modules,readonly=on,$share" \
    -virtfs "local,mount_tag=job,path=$run/job,$share" </dev/null &
  guest=$!
}

# Relays the command's output until the guest ends, and exits with the command's status.
follow_guest() {
  local status=0
  tail --pid="$guest" -s 0.1 -c +1 -f "$run/job/stdout" &
  tail --pid="$guest" -s 0.1 -c +1 -f "$run/job/stderr" >&2 &
  wait "$guest" || status=$?
  guest=
  wait
  [[ ! -s $run/job/status ]] || exit "$(<"$run/job/status")"
  [[ ! -e $run/console ]] || tail -n 40 "$run/console" >&2
  ((status != timed_out)) ||
    fail "the guest was stopped after $timeout_s s; SOFTROCE_TIMEOUT sets the limit" $timed_out
  fail "the guest ended without a result"
}

(($# > 0)) || fail "usage: with_softroce.sh COMMAND [ARG...]"
if [[ $1 == --can-get-kernel ]]; then
  can_get_kernel
  exit
fi
require_host

run=$(mktemp -d)
guest=
trap '[[ -z $guest ]] || kill "$guest" 2>/dev/null || true; rm -rf "$run"' EXIT
# A status of $no_result has been explained already.
trap '(($? == no_result)) && exit $no_result; fail "this step failed: $BASH_COMMAND"' ERR

mkdir -p "${cache%/*}"
{
  flock 9
  [[ -e $cache/vmlinuz ]] || fetch_kernel >&2
} 9>"$cache.lock"
write_initrd
write_job "$@"
start_guest
follow_guest
