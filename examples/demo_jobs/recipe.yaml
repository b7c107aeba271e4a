# A TRL recipe that was written for an older release.
model_name_or_path: llama-70b
dataset_name: data
output_dir: out
max_seq_length: 4096
bf16: true
eval_strategy: epoch
load_best_model_at_end: true
