#!/bin/bash
CUDA_VISIBLE_DEVICES=0,1,3 python train_matching.py --gpus=0,1,3
