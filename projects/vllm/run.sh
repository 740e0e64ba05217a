#!/usr/bin/env bash
# vLLM with vllm-ascend, against transformers. The environment takes 7 GB, because torchvision needs PyPI's own torch.
source "$(dirname "$0")/../prepare.sh"
export VLLM_HOST_IP=127.0.0.1 VLLM_NO_USAGE_STATS=1

TORCH=2.13.0 prepare "torch===2.13.0" torchvision==0.28.0
export VLLM_CACHE_ROOT=$SCRATCH/cache ASCEND_PROCESS_LOG_PATH=$SCRATCH/logs
pip install -q --no-deps vllm==0.27.1
pip install -q -r <(python requirements.py)
npusim provide torch-npu triton-ascend==3.2.2
eval "$(npusim env)"
COMPILE_CUSTOM_KERNELS=0 pip install -q --no-deps --no-build-isolation vllm-ascend==0.27.1rc1

python tiny_models.py "$SCRATCH"
for cards in 1 2; do
  tiny() { npusim check generate.py "$SCRATCH/$1" --dtype bfloat16 --cards $cards "${@:2}"; }
  tiny qwen3 --eager
  tiny qwen3-moe --eager --expert-parallel
  tiny deepseek-v3 --expert-parallel
  tiny w8a8 --eager --float-model "$SCRATCH/qwen3-moe"
done
npusim check generate.py
npusim check serve.py --enforce-eager
