#!/usr/bin/env bash
# run.sh BUILD SECONDS [TARGET...]: runs each libFuzzer target, or all, for so long. Corpora, logs
# and the inputs that fail stay in BUILD/corpus, so a later run goes on from there.
set -euo pipefail

readonly fuzzer=$1/bin/warpline_fuzz corpus=$1/corpus seconds=$2
shift 2
if (($# > 0)); then
  targets=("$@")
else
  mapfile -t targets < <("$fuzzer" --list)
fi
export UBSAN_OPTIONS=print_stacktrace=1

status=0
for target in "${targets[@]}"; do
  log=$corpus/$target.log
  mkdir -p "$corpus/$target"
  if "$fuzzer" --target="$target" --seeds="$corpus/$target" &>"$log" &&
    "$fuzzer" --target="$target" -max_total_time="$seconds" -timeout=60 -max_len=1100 \
      -len_control=0 -artifact_prefix="$corpus/$target-" "$corpus/$target" &>"$log"; then
    echo "$target: $(grep DONE "$log")"
  else
    grep -v '^#[0-9]' "$log" | tail -n 60
    echo "$target FAILED. To try an input again: $fuzzer --target=$target FILE"
    status=1
  fi
done
exit $status
