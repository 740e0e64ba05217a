#!/usr/bin/env bash
# Ray's accelerator manager counts the cards and hands them out.
source "$(dirname "$0")/../prepare.sh"
prepare ray==2.61.0

npusim check --devices 4 count_cards.py
