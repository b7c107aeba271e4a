model_name_or_path: llama-70b
dataset_name: trl-lib/Capybara
output_dir: out
max_length: 4096
per_device_train_batch_size: 8
deepspeed: zero.json
