#!/usr/bin/env bash
# DeepSpeed trains, saves and resumes on two cards, under ZeRO-2 and ZeRO-3, with and without CPU offload.
source "$(dirname "$0")/../prepare.sh"
prepare deepspeed==0.20.4 transformers ninja

npusim check --nproc 2 train.py "$SCRATCH"

# Without values, ZeRO-3 takes the same memory as with them.
npusim check --nproc 2 --json "$SCRATCH/check.json" sized.py
npusim size --nproc 2 --keep 4K --json "$SCRATCH/size.json" sized.py
python - "$SCRATCH"/{check,size}.json <<'END'
import json, sys

computed, sized = ([use["peak_allocated"] for use in json.load(open(path))["runs"][0]["memory"]] for path in sys.argv[1:])
assert computed == sized, (computed, sized)
END
npusim size --ranks 16 --steps 2 sized.py 8B
