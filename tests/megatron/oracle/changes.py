"""The small changes that take a valid Megatron-LM launch to the boundary."""

CONNECTIONS = "CUDA_DEVICE_MAX_CONNECTIONS"
TP, PP, CP = "tensor-model-parallel-size", "pipeline-model-parallel-size", "context-parallel-size"
EP, ETP = "expert-model-parallel-size", "expert-tensor-parallel-size"
FIRST, LAST = "decoder-first-pipeline-num-layers", "decoder-last-pipeline-num-layers"
CHUNK, CHUNKS = "num-layers-per-virtual-pipeline-stage", "num-virtual-stages-per-pipeline-rank"
DISPATCHER, BACKEND = "moe-token-dispatcher-type", "moe-flex-dispatcher-backend"
ON, MAYBE, MOSTLY = [True], [None, True], [None, True, True, True]

# Each change sets some flags, or VARIABLES, to one of these values. None removes one.
CHANGES = [
    {TP: [1, 2, 3, 4, 8]},
    {PP: [1, 2, 3, 4]},
    {CP: [1, 2, 3, 4]},
    {EP: [1, 2, 3, 4, 8]},
    {ETP: [None, 1, 2, 4]},
    {"num-experts": [None, 0, 2, 6, 8, 12]},
    {FIRST: [None, 1, 2, 3, 4], LAST: [None, 1, 2, 3, 4]},
    {FIRST: [None, 2, 4], LAST: [None, 2, 4], CHUNKS: [2]},
    {CHUNK: [1, 2, 3, 4]},
    {CHUNKS: [1, 2, 3]},
    {CHUNKS: [2], "no-overlap-p2p-communication": ON},
    {CHUNKS: [2], "microbatch-group-size-per-virtual-pipeline-stage": [1, 2, 3, 4, 5]},
    {
        "account-for-embedding-in-pipeline-split": MAYBE,
        "account-for-loss-in-pipeline-split": MAYBE,
    },
    {
        "pipeline-model-parallel-layout": [
            "Et*4|t*4L",
            "E|(tt|)*2t*4L",
            "Et*4L",
            "t*2|t*2",
            "Et|t|t|tL",
        ]
    },
    {"use-tp-pp-dp-mapping": ON},
    {"decrease-batch-size-if-needed": ON, "global-batch-size": [5, 30, 100]},
    {"global-batch-size": [None, 0, 8, 24, "1e2"]},
    {"eval-global-batch-size": [6, 64], "eval-micro-batch-size": [None, 1, 3]},
    {"sequence-parallel": MAYBE},
    {"group-query-attention": MAYBE, "num-query-groups": [None, 1, 2, 3, 4, 6, 8]},
    {"kv-channels": [None, 64], "hidden-size": [1000, 1030]},
    {"ffn-hidden-size": [None, 1026, 1028], "swiglu": MAYBE},
    {"moe-ffn-hidden-size": [64, 65, 66]},
    {"moe-layer-freq": [2], "ffn-hidden-size": [1025, 1028]},
    {"seq-length": [1026, 1028, 1032, 2048, 4096]},
    {
        "position-embedding-type": ["rope", "learned_absolute", "yarn", "alibi"],
        "seq-length": [1536, 4608],
    },
    {"fp16": MAYBE, "bf16": MAYBE},
    {"disable-bias-linear": [None]},
    {
        "moe-router-topk": [1],
        "moe-router-pre-softmax": MAYBE,
        "moe-router-score-function": [None, "sigmoid"],
    },
    {
        "moe-router-topk": [1],
        "moe-router-load-balancing-type": ["sinkhorn", "none"],
        "moe-aux-loss-coeff": [0],
    },
    {"moe-router-num-groups": [None, 2, 3, 4], "moe-router-group-topk": [None, 1, 3]},
    {DISPATCHER: [None, "alltoall", "flex", "alltoall_seq"], BACKEND: [None, "deepep", "hybridep"]},
    {DISPATCHER: ["alltoall", "flex"], "moe-enable-deepep": ON, BACKEND: [None, None, "hybridep"]},
    {
        DISPATCHER: [None, "alltoall", "flex"],
        "moe-shared-expert-overlap": ON,
        "moe-shared-expert-intermediate-size": [None, 48, 50],
    },
    {
        DISPATCHER: ["alltoall", "flex"],
        "moe-pad-expert-input-to-capacity": ON,
        "moe-expert-capacity-factor": [None, 1.0],
    },
    {"moe-grouped-gemm": ON},
    {"tp-comm-overlap": ON},
    {
        "overlap-param-gather": ON,
        "overlap-grad-reduce": MAYBE,
        "use-distributed-optimizer": MAYBE,
    },
    {
        "use-megatron-fsdp": ON,
        "ckpt-format": [None, "fsdp_dtensor", "fsdp_dtensor"],
        "megatron-fsdp-main-grads-dtype": [None, "fp32"],
        CONNECTIONS: [None, 1, 8],
    },
    {
        "use-torch-fsdp2": ON,
        "no-gradient-accumulation-fusion": MOSTLY,
        "untie-embeddings-and-output-weights": MOSTLY,
        "use-distributed-optimizer": [None, None, None, True],
        CONNECTIONS: [None, None, 1],
    },
    {"ckpt-format": ["torch", "fsdp_dtensor", "torch_dcp", "zarr"]},
    {CONNECTIONS: [None, 1, 8, 32]},
    {
        "recompute-granularity": ["full", "selective"],
        "recompute-method": [None, "uniform"],
        "recompute-num-layers": [None, 1],
    },
    {"recompute-activations": ON, "recompute-method": [None, "block"]},
    {
        "train-iters": [None],
        "train-samples": [9600],
        "lr-decay-iters": [None, 50],
        "lr-warmup-samples": [None, 96],
    },
    {
        "train-samples": [None, 9600],
        "lr-decay-samples": [None, 960],
        "lr-warmup-samples": [None, 0, 96],
    },
    {"lr-warmup-fraction": [0.01], "lr-warmup-iters": [None, 0, 10]},
    {"min-lr": ["1e-5", "3e-4", "1e-3"]},
    {"save": ["checkpoints"], "save-interval": [None, 50]},
    {"eval-interval": [None]},
    {"data-path": ["corpus"], "mock-data": MAYBE},
    {
        "fp8-format": [None, "hybrid"],
        "fp8-param-gather": MAYBE,
        "use-distributed-optimizer": MAYBE,
    },
    {
        "cross-entropy-loss-fusion": [None, True, True],
        "cross-entropy-fusion-impl": ["te", "te", "native"],
    },
    {"train-iters": [None, 0, 10], "lr-warmup-iters": [None, 9, 10], "lr-decay-iters": [None, 20]},
    {"lr": [None, "1e-4"], "lr-warmup-fraction": [None, 0.5, 1], "lr-decay-iters": [None, 0, 50]},
    {
        "weight-decay-incr-style": ["cosine"],
        "start-weight-decay": [None, 0],
        "end-weight-decay": [1],
    },
    {"lr-decay-style": ["WSD"], "lr-wsd-decay-iters": [None, 10]},
    {"override-opt_param-scheduler": ON, "use-checkpoint-opt_param-scheduler": MAYBE},
    {
        "train-iters": [None],
        "train-samples": [64],
        "global-batch-size": [32],
        "rampup-batch-size": ["16 16 9600", "8 8 9600", "3 29 9600", "16 12 9600", "32 8 9600"],
    },
    {
        "use-precision-aware-optimizer": MOSTLY,
        "optimizer-cpu-offload": MAYBE,
        "exp-avg-dtype": [None, "bf16"],
        "optimizer": [None, None, "sgd"],
    },
    {
        **dict.fromkeys(["use-precision-aware-optimizer", "use-distributed-optimizer"], ON),
        **dict.fromkeys(["optimizer-cpu-offload", "fp8-param-gather"], ON),
        "fp8-format": ["e4m3"],
        "fp8-recipe": [None, "blockwise"],
    },
    {"optimizer": ["muon", "dist_muon"], "overlap-grad-reduce": MAYBE},
    {"num-distributed-optimizer-instances": [2, 3, 4], "use-distributed-optimizer": ON},
    {
        "overlap-moe-expert-parallel-comm": MOSTLY,
        "delay-wgrad-compute": MAYBE,
        CHUNKS: [None, 2],
        "recompute-activations": MAYBE,
        "recompute-modules": [None, "moe", "mlp"],
    },
    {
        "recompute-granularity": [None, "selective", "selective"],
        "recompute-modules": ["moe_act", "mla_up_proj", "core_attn layernorm", "shared_experts"],
        "fp8-format": [None, "hybrid"],
    },
    {
        "recompute-granularity": [None, "full", "full"],
        "recompute-method": ["uniform"],
        "recompute-num-layers": [1],
        "distribute-saved-activations": MAYBE,
        "moe-layer-recompute": MAYBE,
    },
    {"moe-router-enable-expert-bias": ON, "moe-router-score-function": [None, "sigmoid"]},
    {"moe-layer-freq": ["([0]+[1]*3)", "[0]*2+[1]*6", "([0,1]*2)*3", "[0,1]"]},
    {"transformer-impl": ["local"]},
    {
        "cp-comm-type": ["a2a", "a2a+p2p"],
        "hierarchical-context-parallel-sizes": [None, "2 1", "2 2"],
    },
    {"no-position-embedding": ON, "position-embedding-type": [None, "rope"]},
    {"first-last-layers-bf16": ON, "fp8-format": ["e4m3"], "fp8-recipe": [None, "tensorwise"]},
    {
        "deterministic-mode": ON,
        "use-flash-attn": MAYBE,
        "cross-entropy-loss-fusion": [None, None, True],
        "NCCL_ALGO": [None, "Ring", "Ring"],
    },
    {"tokenizer-type": ["HuggingFaceTokenizer", "Llama2Tokenizer"], "tokenizer-model": [None, "t"]},
    {"vocab-size": [None]},
    {"mock-data": [None], "train-data-path": ["corpus"], "split": [None, "98,1,1"]},
    *({name: [None]} for name in ("micro-batch-size", "max-position-embeddings")),
    *({name: [4]} for name in ("batch-size", "model-parallel-size", "local_rank", "local-rank")),
    *(
        {name: ON}
        for name in (
            "checkpoint-activations",
            "no-async-tensor-model-parallel-allreduce",
            "no-scatter-gather-tensors-in-pipeline",
            "sequence_parallel",
            "use-distributed-optim",
            "log-throughput",
            "no-query-key-layer-scaling",
            "fp16-lm-cross-entropy",
        )
    ),
]
