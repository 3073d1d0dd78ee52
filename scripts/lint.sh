#!/usr/bin/env bash
# lint.sh [STEP...]: runs the named checks, or all of format, layers, reference, shell, python and
# tidy. The step `fix` rewrites the files in the project's format, and the C reference.
set -euo pipefail
cd "$(dirname "$0")/.."

readonly environment=build-lint
readonly requirements=scripts/lint_requirements.txt

sources() {
  find . \( -path './build*' -o -name '.?*' \) -prune -o \
    -type f -regextype egrep -regex ".*\.($1)" -printf '%P\n' | sort
}

c_sources() { sources 'c|cpp|cu|cuh|h|hpp'; }

# Debian 12 has no ruff, and the findings of both tools change with their versions.
python_tool() {
  if ! cmp -s $requirements $environment/installed.txt; then
    echo "Installing ruff, mypy and nanobind into $environment/" >&2
    python3 -m venv $environment
    $environment/bin/pip install --quiet --disable-pip-version-check -r $requirements
    cp $requirements $environment/installed.txt
  fi
  "$environment/bin/$1" "${@:2}"
}

step_fix() {
  c_sources | xargs clang-format -i
  python_tool ruff check --quiet --select I --fix
  python_tool ruff format
  python3 scripts/reference.py .
}

step_format() { c_sources | xargs clang-format --dry-run --Werror; }

step_layers() { python3 scripts/check_layers.py .; }

step_reference() { python3 scripts/reference.py --check .; }

step_shell() { sources sh | xargs shellcheck .ci/run; }

step_python() {
  python_tool ruff format --diff
  python_tool ruff check
  python_tool mypy
}

step_tidy() {
  cmake --preset release >/dev/null
  python3 scripts/tidy.py build
  tidy_binding
}

# Only pip builds the binding, so build/ does not know of it. Its files are checked as one unit.
tidy_binding() {
  local nanobind python files=(python/binding/*.cpp)
  nanobind=$(python_tool python -m nanobind --include_dir)
  python=$(python3 -c 'import sysconfig; print(sysconfig.get_path("include"))')
  local others=("${files[@]:1}")
  clang-tidy --quiet --header-filter=python/binding/ "${files[0]}" -- -std=c++20 -Iinclude \
    -isystem "$nanobind" -isystem "$python" "${others[@]/#/--include=}"
}

(($# > 0)) || set -- format layers reference shell python tidy
for step in "$@"; do
  if ! declare -F "step_$step" >/dev/null; then
    echo "lint.sh: '$step' is none of format, layers, reference, shell, python, tidy and fix" >&2
    exit 2
  fi
  echo "lint: $step"
  "step_$step"
done
