#!/usr/bin/env bash
# verl's SFT trainer fine-tunes SmolLM2 under FSDP, with packed sequences. It starts no Ray cluster.
source "$(dirname "$0")/../prepare.sh"
prepare verl==0.9.1 fastapi uvicorn  # it imports those two without requiring them

python ../conversations.py |
  python -c "import pandas, sys; pandas.read_json(sys.stdin, lines=True).to_parquet(sys.argv[1])" "$SCRATCH/data.parquet"
model=$(hf download --quiet HuggingFaceTB/SmolLM2-135M-Instruct --include "*.json" --include model.safetensors)
cd "$SCRATCH"
npusim check --nproc 1 -m verl.trainer.sft_trainer model.path="$model" data.train_files=data.parquet \
  data.train_batch_size=8 data.num_workers=0 data.ignore_input_ids_mismatch=true optim.lr=1e-4 \
  trainer.total_epochs=3 trainer.logger=[console] trainer.device=npu checkpoint.save_contents=[model]
