#!/usr/bin/env bash
# install_packages.sh GROUP...: installs the Debian or Ubuntu packages that are missing for build,
# test, rdma, fuzz, python, deb or lint. It looks for what a package provides, so a tool from
# elsewhere counts.
set -euo pipefail

missing=()
lists_are_missing=false

need_command() { command -v "$2" >/dev/null || missing+=("$1"); }

need_header() { [[ -e /usr/include/$2 || -e /usr/local/include/$2 ]] || missing+=("$1"); }

find_missing() {
  case $1 in
    build)
      [[ -n ${CXX:-} ]] || need_command g++ c++
      need_command cmake cmake
      need_command ninja-build ninja
      need_header libfmt-dev fmt/format.h
      need_header libcli11-dev CLI/CLI.hpp
      need_header nlohmann-json3-dev nlohmann/json.hpp
      need_header libhwloc-dev hwloc.h
      need_header libibverbs-dev infiniband/verbs.h
      need_header libfabric-dev rdma/fabric.h
      need_command pkg-config pkg-config
      pkg-config --exists pmix 2>/dev/null || missing+=(libpmix-dev)
      ;;
    test)
      need_command python3 python3
      need_header libgtest-dev gtest/gtest.h
      need_command openmpi-bin mpirun
      pkg-config --exists ompi-c 2>/dev/null || missing+=(libopenmpi-dev)
      need_command spin spin
      need_command libfabric-bin fi_pingpong
      PATH=$PATH:/usr/sbin:/sbin need_command iproute2 ip
      ;;
    rdma)
      need_command qemu-system-x86 qemu-system-x86_64
      need_command cpio cpio
      need_command xz-utils unxz
      PATH=$PATH:/usr/sbin:/sbin need_command kmod modprobe
      PATH=$PATH:/usr/sbin:/sbin need_command iproute2 rdma
      if [[ ! -x /bin/busybox ]] || ldd /bin/busybox &>/dev/null; then
        missing+=(busybox-static)
      fi
      [[ -e /etc/libibverbs.d/rxe.driver ]] || missing+=(ibverbs-providers)
      "$(dirname "$0")/with_softroce.sh" --can-get-kernel || lists_are_missing=true
      ;;
    fuzz)
      need_command clang clang++
      need_command llvm llvm-symbolizer
      compgen -G "$(clang++ -print-runtime-dir 2>/dev/null)/libclang_rt.fuzzer*" >/dev/null ||
        missing+=(libclang-rt-dev)
      ;;
    python)
      python3 -c 'import ensurepip' 2>/dev/null || missing+=(python3-venv)
      python3 -c 'import os, sysconfig; os.stat(sysconfig.get_path("include") + "/Python.h")' \
        2>/dev/null || missing+=(python3-dev)
      ;;
    deb)
      need_command dpkg-dev dpkg-shlibdeps
      need_command file file
      ;;
    lint)
      need_command clang-format clang-format
      need_command clang-tidy clang-tidy
      need_command shellcheck shellcheck
      find_missing python
      ;;
    *)
      echo "install_packages.sh: '$1' is none of build, test, rdma, fuzz, python, deb and lint" >&2
      exit 2
      ;;
  esac
}

give_up() {
  cat >&2 <<EOF
Cannot install the missing packages: $1. As root, run
  apt-get update${missing[*]:+ && apt-get install ${missing[*]}}
or, if you have them in another place, run make with INSTALL_PACKAGES=no.
EOF
  exit 1
}

case ${INSTALL_PACKAGES:-yes} in
  [Nn][Oo] | [Oo][Ff][Ff] | [Ff]alse | 0) exit 0 ;;
esac
for group in "$@"; do
  find_missing "$group"
done
((${#missing[@]} > 0)) || $lists_are_missing || exit 0

if ! command -v apt-get >/dev/null; then
  ((${#missing[@]} > 0)) || exit 0
  echo "These Debian packages, or this system's equivalents, seem to be missing: ${missing[*]}" >&2
  exit 0
fi

apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=120)
if ((EUID != 0)); then
  command -v sudo >/dev/null || give_up "you are not root, and there is no sudo"
  apt=(sudo "${apt[@]}")
fi
if ((${#missing[@]} == 0)); then
  echo "Fetching apt's package lists, to find a kernel for the Soft-RoCE guest"
  "${apt[@]}" update || true
  exit 0
fi
echo "Installing missing packages: ${missing[*]}"
# One broken source fails the update, though the others may have all that is needed.
"${apt[@]}" update || true
"${apt[@]}" install -y --no-install-recommends "${missing[@]}" || give_up "the installation failed"
