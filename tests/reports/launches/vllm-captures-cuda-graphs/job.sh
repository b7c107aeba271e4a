#!/bin/bash
python3 -m verl.trainer.main_ppo \
  actor_rollout_ref.model.path=models/llama-2-7b \
  actor_rollout_ref.rollout.name=vllm \
  actor_rollout_ref.rollout.enforce_eager=false \
  trainer.nnodes=2 trainer.n_gpus_per_node=8
