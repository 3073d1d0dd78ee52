#!/usr/bin/env bash
# Checks ring.pml with spin: that it has no error, and that it has one with each of its flaws.
# FRAMES=4 searches further. Exits with 77 if spin is missing.
set -euo pipefail

model=$(realpath "$(dirname "$0")/ring.pml")
if ! command -v spin >/dev/null; then
  echo "The model needs spin."
  exit 77
fi
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
cd "$folder"
spin -DFRAMES="${FRAMES:-3}" -a "$model"
cc -O1 -w -DSAFETY -DNOFAIR -DMEMLIM=2048 pan.c -o pan

status=0
while read -r _ name number; do
  report=$(FLAW=$number ./pan -n -m1000000 -w22)
  states=$(awk '/states, stored/ { print $1 }' <<<"$report")
  found=$(sed -nE 's/^pan:1: (assertion violated|invalid end state).*/\1/p' <<<"$report")
  if [[ $name != NO_FLAW && -n $found ]]; then
    echo "$name: $found, as it should be"
  elif [[ $name == NO_FLAW && $report == *"errors: 0"* ]] &&
    ! grep -qE 'too small|not completed' <<<"$report"; then
    echo "$name: no error in all $states states"
  else
    echo "$name: FAILED"
    echo "$report"
    status=1
  fi
done < <(grep '^#define NO_' "$model")
exit $status
