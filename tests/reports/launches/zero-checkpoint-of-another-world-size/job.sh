#!/bin/bash
deepspeed --num_gpus 3 train.py
