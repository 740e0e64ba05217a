#!/usr/bin/env bash
# ms-swift fine-tunes SmolLM2 with LoRA, and saves the adapter.
source "$(dirname "$0")/../prepare.sh"
prepare ms-swift==4.6.0 transformers==5.2.0

python ../conversations.py > "$SCRATCH/data.jsonl"
npusim check --devices 1 -m swift.cli.sft --use_hf true --model HuggingFaceTB/SmolLM2-135M-Instruct \
  --model_type llama --template chatml --dataset "$SCRATCH/data.jsonl" --torch_dtype bfloat16 --learning_rate 1e-3 \
  --per_device_train_batch_size 8 --gradient_accumulation_steps 1 --max_steps 3 --logging_steps 1 \
  --dataloader_num_workers 0 --report_to none --output_dir "$SCRATCH/out" --add_version false
test -s "$SCRATCH/out/checkpoint-3/adapter_model.safetensors"
