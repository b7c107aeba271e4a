#!/bin/bash
#SBATCH --nodes=4 --gres=gpu:h100:8 --ntasks-per-node=1
HEAD=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
srun torchrun --nnodes 4 --nproc_per_node 8 --rdzv_backend c10d --rdzv_endpoint "$HEAD:29500" \
    -m trl.scripts.sft --config finetune.yaml
