#!/bin/bash
export FI_PROVIDER=efa FI_EFA_USE_DEVICE_RDMA=1
mpirun -np 16 -N 8 -x FI_PROVIDER -x FI_EFA_USE_DEVICE_RDMA python train.py --num-workers 4
