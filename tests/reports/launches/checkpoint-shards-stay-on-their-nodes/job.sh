#!/bin/bash
#SBATCH --nodes=2 --gres=gpu:1 --ntasks-per-node=1
HEAD=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
srun torchrun --nnodes 2 --nproc_per_node 1 --rdzv_backend c10d --rdzv_endpoint "$HEAD:29500" train.py
