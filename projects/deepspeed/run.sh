#!/usr/bin/env bash
# DeepSpeed trains, saves and resumes on two cards, under ZeRO-2 and ZeRO-3, with and without CPU offload.
source "$(dirname "$0")/../prepare.sh"
prepare deepspeed==0.20.4 transformers ninja

npusim check --nproc 2 train.py "$SCRATCH"
