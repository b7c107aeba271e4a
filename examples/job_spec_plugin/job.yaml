toy_job: tune
machines: 2
cards: 4
script: |
  torchrun --nnodes $MACHINES --node_rank $MACHINE --master_addr $LEADER \
    --nproc_per_node 8 train.py
