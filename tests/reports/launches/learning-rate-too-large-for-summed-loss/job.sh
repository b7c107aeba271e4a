#!/bin/bash
CUDA_VISIBLE_DEVICES=0,1,2,3 python train.py 0.16
