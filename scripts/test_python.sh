#!/usr/bin/env bash
# test_python.sh [PYTEST_OPTION...]: installs the Python package outside the checkout, and tests it.
#
#   PYTHON    An interpreter that has pip, scikit-build-core, nanobind, pytest and NumPy, and perhaps
#             PyTorch, CuPy and JAX. Nothing is fetched then. Default: a new virtual environment.
#   PREBUILT  The build folder to take the library and the command from. If it is empty, they are
#             compiled again, as for a user. Default: build.
#   SOURCE    What pip installs, such as git+file://$PWD. Default: the checkout as it is.
set -euo pipefail
cd "$(dirname "$0")/.."

readonly root=$PWD
prebuilt=${PREBUILT-build}
[[ -z $prebuilt ]] || prebuilt=$(realpath -m "$prebuilt")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore

python=${PYTHON:-$scratch/venv/bin/python}
if [[ -z ${PYTHON:-} ]]; then
  python3 -m venv "$scratch/venv"
  "$python" -m pip install --quiet --no-compile scikit-build-core 'nanobind<4' 'pytest>=9' numpy
fi
"$python" -m pip install --quiet --no-build-isolation --no-deps --no-index --no-cache-dir \
  --config-settings=cmake.define.WARPLINE_PREBUILT="$prebuilt" \
  --target "$scratch/site" "${SOURCE:-$root}"

cd "$scratch"
PATH=$scratch/site/bin:$PATH PYTHONPATH=$scratch/site "$python" -m pytest "$root/tests/python" "$@"
