#!/bin/bash
export CUDA_DEVICE_MAX_CONNECTIONS=1
torchrun --nproc_per_node 2 pretrain_gpt.py \
  --num-layers 2 --hidden-size 256 --num-attention-heads 8 --swiglu --disable-bias-linear \
  --seq-length 64 --max-position-embeddings 64 --position-embedding-type rope \
  --micro-batch-size 1 --global-batch-size 2 --train-iters 1000 --lr 1e-4 --bf16 \
  --tokenizer-type NullTokenizer --vocab-size 1023 --mock-data --eval-iters 1 --eval-interval 500 \
  --ckpt-format torch --no-load-optim --no-load-rng --exit-on-missing-checkpoint \
  --no-position-embedding --load megatron-checkpoint/iter_0000001
