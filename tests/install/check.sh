#!/usr/bin/env bash
# check.sh BUILD: installs a finished build into temporary folders, by `cmake --install` and from
# its .deb, and uses each installation as a user would.
set -Eeuo pipefail

build=$(realpath "${1:?usage: check.sh BUILD_FOLDER}")
checkout=$(realpath "$(dirname "$0")/../..")
scratch=$(realpath "$(mktemp -d)")
version=$(sed -n 's/^CMAKE_PROJECT_VERSION:STATIC=//p' "$build/CMakeCache.txt")
readonly build checkout scratch version log=$scratch/log

# Installing and packing both rewrite the list of what the user last installed.
readonly manifest=$build/install_manifest.txt
[[ ! -e $manifest ]] || mv "$manifest" "$scratch/manifest"
clean_up() {
  rm -f "$manifest"
  [[ ! -e $scratch/manifest ]] || mv "$scratch/manifest" "$manifest"
  rm -rf "$scratch"
}
trap clean_up EXIT
unset LD_LIBRARY_PATH DESTDIR PKG_CONFIG_PATH

fail() {
  echo "$1" >&2
  return 1
}

# Only a step that fails shows its output.
exec 3>&2
trap '((BASH_SUBSHELL > 0)) || { cat "$log"; echo "install: failed: $current"; } >&3' ERR
step() {
  current=$1
  echo "install: $current"
  "${@:2}" >"$log" 2>&1
}

# It is moved, so that a file which names the prefix cannot work.
install_and_move() {
  cmake --install "$build" --prefix "$scratch/first place"
  mv "$scratch/first place" "$scratch/moved"
}

pack_and_unpack() {
  cpack --config "$build/CPackConfig.cmake" -B "$scratch/deb"
  local deb=("$scratch"/deb/warpline_"$version"_*.deb)
  dpkg-deb --raw-extract "${deb[0]}" "$scratch/root"
  grep '^Depends: .*libstdc++6' "$scratch/root/DEBIAN/control" || fail "it lacks its dependencies"
  grep '^Depends: .*libhwloc' "$scratch/root/DEBIAN/control" || fail "the launcher needs hwloc"
  grep -r ldconfig "$scratch/root/DEBIAN" || fail "it does not run ldconfig"
}

# dpkg installs it into an overlay of the system that only this mount namespace sees. The system's
# own search paths must then find the command, the library and the header.
install_the_deb() {
  local deb=("$scratch"/deb/warpline_"$version"_*.deb)
  mkdir "$scratch/layers"
  # shellcheck disable=SC2016  # The inner shell expands these.
  unshare --mount sh -euc '
    mount -t tmpfs layers "$1"
    for folder in usr etc var; do
      mkdir "$1/$folder" "$1/$folder.work"
      mount -t overlay overlay "/$folder" \
        -o "lowerdir=/$folder,upperdir=$1/$folder,workdir=$1/$folder.work"
    done
    dpkg --install "$2"
    cc -std=c99 "$3" $(pkg-config --cflags --libs warpline) -o "$1/hello"
    timeout 60 /usr/bin/warpline run -n 2 "$1/hello"
    dpkg --remove warpline
    test ! -e /usr/bin/warpline
  ' sh "$scratch/layers" "${deb[0]}" "$checkout/examples/hello.c"
}

stands_alone() {
  if grep -rIlF -e "$checkout/" -e "$build/" "$prefix"; then
    fail "these files name the checkout or the build folder"
  fi
  local loaded
  loaded=$(ldd "$prefix/bin/warpline" | awk '/libwarpline/ { print $3 }')
  [[ $loaded -ef $libdir/libwarpline.so ]] || fail "the command loads '$loaded'"
}

exports_match_the_headers() {
  cat "$prefix"/include/warpline/*.h | tr '\n' ' ' | grep -oP 'WPL_API [^(;#]*\b\Kwpl_\w+(?=\()' |
    sed 's/$/@@WARPLINE/' | sort >declared
  nm --dynamic --defined-only "$libdir/libwarpline.so" | awk '$2 != "A" { print $3 }' |
    sed 's/@@WARPLINE_[0-9.]*$/@@WARPLINE/' | sort >exported
  diff declared exported
}

run_main_job() {
  diff <(echo "warpline $version") <("$prefix/bin/warpline" --version)
  timeout 120 "$prefix/bin/warpline" bench latency --memory host --sizes 8,1M --validate
}

build_with_pkg_config() {
  local -x PKG_CONFIG_LIBDIR=$libdir/pkgconfig
  local flags
  pkg-config --exact-version="$version" warpline
  read -ra flags < <(pkg-config --cflags --libs warpline)
  cp "$checkout/examples/hello.c" .
  "${CC:-cc}" -std=c99 hello.c "${flags[@]}" -Wl,-rpath,"$libdir" -o hello
  timeout 60 "$prefix/bin/warpline" run -n 4 ./hello
}

build_for_libmp() {
  local -x PKG_CONFIG_LIBDIR=$libdir/pkgconfig
  local flags
  diff -r "$checkout/compat/libmp/include" "$prefix/include/warpline-mp"
  read -ra flags < <(pkg-config --cflags --libs warpline-mp)
  printf '#include <mp.h>\nint main(void) { int v; return mp_query_param(MP_PARAM_VERSION, &v); }\n' >mp.c
  mpicc -std=c99 mp.c "${flags[@]}" -Wl,-rpath,"$libdir" -o mp
  ./mp
}

preloads_its_own_nccl() {
  "$prefix/bin/warpline" preload nccl ldd /bin/true >loaded
  grep -F "$libdir/warpline/libnccl.so.2" loaded || fail "another library is preloaded"
  [[ $(awk '/libwarpline.so/ { print $3 }' loaded) -ef $libdir/libwarpline.so ]] ||
    fail "it does not load the Warpline beside it"
  ! compgen -G "$libdir/libnccl*" || fail "it would stand in for NCCL unasked"
}

build_with_cmake() {
  cp -r "$checkout/tests/install/project" .
  cp "$checkout/examples/ping.cpp" project
  cmake -G Ninja -S project -B build -DCMAKE_PREFIX_PATH="$prefix" \
    -DWANTED_VERSION="${version%.*}" "$@"
  grep -F "warpline_DIR:PATH=$prefix/" build/CMakeCache.txt || fail "it found another Warpline"
  cmake --build build
  ctest --test-dir build --output-on-failure --no-tests=error --timeout 60
}

# use PREFIX [CMAKE_OPTION...]
use() {
  prefix=$1
  libdir=$(find "$prefix" -name libwarpline.so -printf %h)
  cd "$(mktemp -d -p "$scratch")"
  step "  it needs nothing from the checkout" stands_alone
  step "  it has every public header" diff -r "$checkout/include/warpline" "$prefix/include/warpline"
  step "  it exports what they declare, with versions" exports_match_the_headers
  step "  warpline bench" run_main_job
  step "  a C program, through pkg-config" build_with_pkg_config
  if [[ -e $libdir/libwarpline_mp.so ]] && pkg-config --exists ompi-c; then
    step "  a program for libmp" build_for_libmp
  fi
  if [[ -e $build/lib/warpline/libnccl.so.2 ]]; then
    step "  warpline preload nccl" preloads_its_own_nccl
  fi
  step "  a CMake project${2:+, with a kernel}" build_with_cmake "${@:2}"
}

step "cmake --install" install_and_move
if command -v nvcc >/dev/null; then
  use "$scratch/moved" -DWITH_KERNEL=ON
else
  use "$scratch/moved"
  echo "install: skipped the kernel, which needs nvcc"
fi
if command -v dpkg-deb >/dev/null; then
  step "the .deb" pack_and_unpack
  use "$scratch/root/usr"
  if unshare --mount true 2>/dev/null; then
    step "dpkg --install, a program, and dpkg --remove" install_the_deb
  else
    echo "install: skipped dpkg --install, which needs root"
  fi
else
  echo "install: skipped the .deb, which needs dpkg"
fi
