#!/bin/bash
#SBATCH --nodes=1 --gres=gpu:4 --mem=80G
accelerate launch --multi_gpu --num_processes 4 train.py
