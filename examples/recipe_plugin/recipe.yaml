# This recipe has a fault: keep_best needs the same interval for evaluation and saving.
base: meta-llama/Llama-3.1-8B
batch: 4
save_each: steps
keep_best: true
