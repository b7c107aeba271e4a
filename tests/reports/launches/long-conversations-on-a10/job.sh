#!/bin/bash
CUDA_VISIBLE_DEVICES=1,2,3 llamafactory-cli train sft.yaml
