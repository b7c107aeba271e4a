model_name_or_path: llama-70b
dataset_name: data
output_dir: out
max_length: 4096
dtype: bfloat16
report_to: none
per_device_train_batch_size: 8
deepspeed: zero.json
