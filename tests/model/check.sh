#!/usr/bin/env bash
# Checks ring.pml and offload.pml with spin: that each has no error, and that it has one with each
# of its flaws. Exits with 77 if spin is missing.
#
# FRAMES=4 searches ring.pml further. Arguments are programs for offload.pml, which are then all
# that is checked. SLOTS and OPENINGS change that model's limits.
set -euo pipefail

# A program, and the flaws that it shows. The end of offload.pml explains the notation.
# With SLOTS=4, "open b+A+a+a a+a+ab" shows NO_KEEPING_OF_THE_CLAIM too.
programs='
fresh aba baa: NO_CHECK_FOR_UNEXPECTED NO_CHECK_FOR_POSTED NO_RETRY_OF_POSTED NO_EPOCH_IN_UNDO
fresh abA b*a: NO_WITHDRAWAL NO_UNDO_AT_A_CLOSED_GATE NO_WAIT_FOR_ROOM
open aAa aaa: NO_DETOUR_COUNT NO_TAKE_BACK_FRAME
open abA baa: NO_CHECK_FOR_DUPLICATES NO_DROP_OF_THE_CLAIMED NO_WAIT_FOR_SETTLING
open AAA aaa:
fresh aAa a+a+a: NO_CHECK_FOR_A_WHOLE_RUN
open A+a a+a: NO_GIVING_UP_OF_THE_CLAIM NO_STOP_AT_A_HOLE_IN_EVICTION NO_TURNS_IN_A_RUN
open a+a+a a+a+a: NO_WAIT_FOR_THE_DRAIN NO_FORWARDING NO_STOP_AT_A_HOLE_IN_LOOK
open A+A+A a+a+a: NO_SORTING_OF_RETURNED
open A+b+a ba+a: NO_ORDER_OF_FORWARDED
open b+A+a a+a|b:
open b+A+aa b|a+a+a: NO_KEEPING_OF_THE_CLAIM
open b+A+a+a a+a+ab:
open aa a|a: NO_COMPARE_IN_CLAIM NO_LATE_DROP_OF_THE_CLAIMED
open A|b ba:
open A+a aa blocks: NO_FRAMES_WITHOUT_THE_GPU
fresh aA aa blocks:
open A+a aa dies: NO_VOID_FOR_A_LOST_MESSAGE NO_WAIT_FOR_EVICTION_AT_A_LOSS
open A+a a+a dies:
open A+a+a aaa dies: NO_PASSING_OF_A_RESENT_HOLE NO_RESENT_MARKER
open a+a+a aaa dies: NO_FINAL_READ
fresh aAa aaa dies:'

models=$(realpath "$(dirname "$0")")
if ! command -v spin >/dev/null; then
  echo "The models need spin."
  exit 77
fi
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
cd "$folder"
status=0

# Takes a model's name and options for spin.
build() {
  model=$models/$1.pml
  spin "${@:2}" -a "$model"
  cc -O1 -w -DSAFETY -DNOFAIR -DMEMLIM=2048 pan.c -o pan
}

flaws() {
  awk '/^#define NO_/ { print $2 }' "$model"
}

# Takes a flaw's name and, for offload.pml, a program.
search() {
  local name=$1 label=${2:+$2, }$1 number report states found
  number=$(awk -v name="$name" '$1 == "#define" && $2 == name { print $3 }' "$model")
  report=$(FLAW=$number PROGRAM=${2:-} ./pan -n -m20000 -w22)
  states=$(awk '/states, stored/ { print $1 }' <<<"$report")
  found=$(sed -nE 's/^pan:1: (assertion violated|invalid end state).*/\1/p' <<<"$report")
  if [[ $name != NO_FLAW && -n $found ]]; then
    echo "$label: $found, as it should be"
  elif [[ $name == NO_FLAW && $report == *"errors: 0"* ]] &&
    ! grep -qE 'too small|not completed' <<<"$report"; then
    echo "$label: no error in all $states states"
  else
    echo "$label: FAILED"
    echo "$report"
    status=1
  fi
}

build offload -DSLOTS="${SLOTS:-2}" -DOPENINGS="${OPENINGS:-3}"
if (($# > 0)); then
  for program in "$@"; do
    search NO_FLAW "$program"
  done
  exit $status
fi
while IFS=: read -r program _; do
  search NO_FLAW "$program"
done < <(grep : <<<"$programs")
for name in $(flaws | grep -vx NO_FLAW); do
  if program=$(grep -w "$name" <<<"$programs"); then
    search "$name" "${program%:*}"
  else
    echo "$name: FAILED, since no program is said to show it"
    status=1
  fi
done

build ring -DFRAMES="${FRAMES:-3}"
for name in $(flaws); do
  search "$name"
done
exit $status
