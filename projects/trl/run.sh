#!/usr/bin/env bash
# TRL fine-tunes a small Qwen3 with GRPO: generation, rewards and updates, all on the card.
source "$(dirname "$0")/../prepare.sh"
prepare trl==0.29.1 transformers==5.2.0

npusim check --devices 1 grpo.py "$SCRATCH"
