#!/bin/bash
#SBATCH --nodes=32 --gres=gpu:8 --ntasks-per-node=1
HEAD=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
srun torchrun --nnodes 32 --nproc_per_node 8 --rdzv_backend c10d --rdzv_endpoint "$HEAD:29500" train.py
