#!/usr/bin/env bash
# demo.sh TOOL: two ranks exchange checked messages, in GPU memory if there is a GPU.
set -euo pipefail

readonly tool=${1:?usage: demo.sh PATH_OF_WARPLINE}
readonly no_gpu=3 # The status of `warpline bench` when it cannot have GPU memory.

bench() {
  local command=("$tool" bench "$1" --memory "$2" --sizes "8,4K,64K,1M" --validate)
  printf '\n$ %s\n' "${command[*]}"
  "${command[@]}"
}

# The ranks take a GPU each when there are enough.
ranks_share_a_gpu() {
  if [[ -n ${CUDA_VISIBLE_DEVICES:-} ]]; then
    [[ $CUDA_VISIBLE_DEVICES != *,* ]]
  else
    (($(nvidia-smi --list-gpus 2>/dev/null | wc -l) < 2))
  fi
}

mps_is_running() { [[ -e ${CUDA_MPS_PIPE_DIRECTORY:-/tmp/nvidia-mps}/nvidia-cuda-mps-control.pid ]]; }

memory=cuda
status=0
bench latency $memory || status=$?
if ((status == no_gpu)); then
  printf '\nThere is no GPU to use, so the demo runs in host memory.\n'
  memory=host
  bench latency $memory
elif ((status != 0)); then
  exit $status
fi
bench bandwidth $memory

printf '\nEvery message was checked, and the times include the checking.\n'
if [[ $memory == cuda ]] && ranks_share_a_gpu && ! mps_is_running; then
  cat <<'EOF'
Both ranks used one GPU and had to take turns on it, at about 0.15 ms a turn. NVIDIA's MPS lets them
run together: start it with `nvidia-cuda-mps-control -d`, and run the demo again.
EOF
fi
