#!/usr/bin/env bash
# test_python.sh [PYTEST_OPTION...]: installs the Python package outside the checkout, and tests it.
#
#   PYTHON    An interpreter that has pip, scikit-build-core, nanobind, pytest and NumPy, and perhaps
#             PyTorch, CuPy and JAX. Nothing is fetched then. Default: a new virtual environment.
#   TORCH     With no, the default interpreter goes without PyTorch, whose tests then skip. Otherwise
#             micromamba fetches its CPU build, 140 MB, if micromamba is installed.
#   PREBUILT  The build folder to take the library and the command from. If it is empty, they are
#             compiled again, as for a user. Default: build.
#   SOURCE    What pip installs, such as git+file://$PWD. Default: the checkout as it is.
#   TEST_LIMIT_SECONDS  How long a job that a test starts may take. Default: 300.
set -euo pipefail
cd "$(dirname "$0")/.."

readonly root=$PWD
prebuilt=${PREBUILT-build}
[[ -z $prebuilt ]] || prebuilt=$(realpath -m "$prebuilt")
scratch=$(mktemp -d)
trap 'wait; rm -rf "$scratch"' EXIT
export PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore

# PyPI's PyTorch brings gigabytes of CUDA. This has the Python version that the package is built for.
fetch_torch() {
  local version
  version=$(python3 -c 'import sysconfig; print(sysconfig.get_python_version())')
  timeout 600 micromamba create --quiet --yes --no-pyc --prefix "$scratch/torch" \
    --override-channels --channel conda-forge "python=$version" pytorch-cpu nomkl numpy 'pytest>=9'
}

python=${PYTHON:-$scratch/venv/bin/python}
fetching=
if [[ -z ${PYTHON:-} ]]; then
  if [[ ${TORCH:-} != no ]]; then
    fetch_torch &>"$scratch/torch.log" &
    fetching=$!
  fi
  python3 -m venv "$scratch/venv"
  "$python" -m pip install --quiet --no-compile scikit-build-core 'nanobind<4' 'pytest>=9' numpy
fi
"$python" -m pip install --quiet --no-build-isolation --no-deps --no-index --no-cache-dir \
  --config-settings=cmake.define.WARPLINE_PREBUILT="$prebuilt" \
  --target "$scratch/site" "${SOURCE:-$root}"

if [[ -n $fetching ]]; then
  if wait "$fetching"; then
    python=$scratch/torch/bin/python
  else
    tail -n 5 "$scratch/torch.log" >&2
    echo "test_python.sh: micromamba is missing or cannot fetch PyTorch, so its tests will skip" >&2
  fi
fi

cd "$scratch"
PATH=$scratch/site/bin:$PATH PYTHONPATH=$scratch/site "$python" -m pytest "$root/tests/python" "$@"
