- name: peer-to-peer-on-rtx-4090
  source: https://github.com/rickyang1114/DDP-practice/issues/1
  symptom: hang
  kind: hardware or network
  cause: Peer-to-peer transfers between the RTX 4090s do not work. NCCL_P2P_LEVEL=NVL avoids them.

- name: logged-loss-not-reduced
  source: https://github.com/karpathy/llm.c/pull/551
  symptom: wrong loss
  kind: the user's Python
  cause: The PyTorch program prints the loss of rank 0 alone, so the run seems to diverge from its
    reference.
  args: [--gpu, NVIDIA A100-SXM4-80GB, --gpus-per-node, '2']
  names: loss.*(reduce|averag)
  fix:
  - {file: train.py, old: shown = loss.detach(), new: 'shown = loss.detach(); dist.all_reduce(shown,
      dist.ReduceOp.AVG)'}
  first_try: missed
  missed: Many correct programs print the loss of one rank on purpose.

- name: loss-divided-by-all-samples
  source: https://github.com/ORNL/HydraGNN/pull/116
  symptom: wrong loss
  kind: the user's Python
  cause: Each rank divides the sum of its own losses by the size of the whole data set.
  args: [--gpu, NVIDIA A100-SXM4-80GB, --gpus-per-node, '2']
  names: loss.*divid
  fix:
  - {file: train.py, old: len(loader.dataset), new: len(loader.sampler)}
  first_try: missed
  missed: What a printed number is meant to be cannot be known.

- name: checkpoint-folder-renamed-by-every-rank
  source: https://github.com/huggingface/transformers/issues/27987
  symptom: bad checkpoint
  kind: upstream bug
  cause: transformers 4.36.0 saves to a temporary folder, and the ranks race to rename it.

- name: rng-states-of-more-gpus
  source: https://github.com/huggingface/transformers/issues/14554
  symptom: failed resume
  kind: upstream bug
  cause: The Trainer restores one random state for each GPU of the earlier run, and fails with fewer
    GPUs.

- name: trainer-gathers-on-one-rank
  source: https://github.com/huggingface/transformers/pull/7365
  symptom: hang
  kind: upstream bug
  cause: The Trainer calls store_flos, which communicates, in the main process only.

- name: node-rank-left-in-the-environment
  source: https://github.com/CompVis/taming-transformers/issues/12
  symptom: hang
  kind: environment
  cause: NODE_RANK is set in the environment of a job on one node, and Lightning waits for other nodes.
  args: [--gpu, NVIDIA A100-SXM4-80GB, --gpus-per-node, '2']
  names: NODE_RANK
  cannot_run: It needs PyTorch Lightning as of 2021.
  invented: The value of NODE_RANK.
  fix:
  - {file: job.sh, old: export NODE_RANK=1, new: unset NODE_RANK}
  first_try: missed
  missed: Lightning's own launcher is not read, and NODE_RANK is right in a job on several nodes.

- name: io-virtualization-blocks-peers
  source: https://github.com/huggingface/accelerate/issues/314
  symptom: NCCL timeout
  kind: hardware or network
  cause: IO virtualization breaks peer-to-peer transfers. NCCL_P2P_DISABLE=1 avoids them.

- name: preprocessing-outlasts-the-timeout
  source: https://github.com/huggingface/diffusers/issues/9936
  symptom: NCCL timeout
  kind: the user's Python
  cause: The main process prepares the whole data set while the others wait in a barrier, for longer
    than NCCL's timeout.
  args: [--gpu, NVIDIA A100-SXM4-80GB, --gpus-per-node, '2']
  timeout: 60
  names: timeout
  invented: The size of the data and the time for each row.
  fix:
  - {file: train.py, old: minutes=10, new: hours=3}
  first_try: missed
  missed: A CPU does not show how long the GPU takes. The rehearsal ends as incomplete on the slow
    line.

- name: ddp-adds-to-a-full-gpu
  source: https://github.com/huggingface/accelerate/issues/1786
  symptom: out of memory
  kind: memory
  cause: The job fills 23 of 24 GB on one GPU, and data parallelism needs more on each GPU.
  args: [--gpu, RTX 3090, --gpus-per-node, '2']
  names: gpu-memory
  invented: The model, sized to fill one GPU.
  fix:
  - {file: job.sh, old: --multi_gpu --num_processes 2, new: --num_processes 1}
  first_try: rehearse
  caught_by: rehearse

- name: every-process-loads-into-host-memory
  source: https://github.com/hiyouga/LlamaFactory/issues/2173
  symptom: out of memory
  kind: memory
  cause: Each process loads its own copy of the model, about 30 GB, into host memory.
  args: [--gpu, NVIDIA A100-SXM4-80GB, --gpus-per-node, '4']
  inputs: [models]
  names: host-memory
  invented: The memory limit, and a short program in place of LLaMA-Factory's.
  fix:
  - {file: job.sh, old: --mem=80G, new: --mem=160G}
  first_try: missed
  caught_by: rehearse

- name: iterable-dataset-ends-unevenly
  source: https://github.com/huggingface/accelerate/issues/221
  symptom: hang
  kind: the user's Python
  cause: The user's IterableDataset does not divide its data evenly among the GPUs, so the job hangs
    at the end of an epoch.
  args: [--gpu, NVIDIA A100-SXM4-80GB, --gpus-per-node, '2']
  names: rehearse-hang
  invented: How the data set divides its files.
  fix:
  - {file: train.py, old: 'torch.cat(files[accelerator.process_index :: accelerator.num_processes])',
    new: 'torch.cat(files)[accelerator.process_index :: accelerator.num_processes]'}
  first_try: missed
  missed: A stream has no length, and reading a real one to its end can take hours. It is listed as
    not checked.

- name: pipeline-sends-in-the-wrong-group
  source: https://github.com/NVIDIA/Megatron-LM/issues/873
  symptom: hang
  kind: upstream bug
  cause: Megatron's batched sends use the wrong process group with more than two pipeline stages.

- name: main-process-port-zero
  source: https://github.com/RLHFlow/Online-RLHF/issues/11
  symptom: hang
  kind: launch or config
  cause: The Accelerate config has main_process_port 0, so the processes never meet.
  args: [--gpu, NVIDIA A100-SXM4-80GB, --gpus-per-node, '2', --assume, accelerate==1.1.1]
  names: port
  fix:
  - file: zero2.yaml
    old: "main_process_port: 0\n"
    new: ''
  cannot_run: It needs an older Accelerate. The installed one picks a free port.
  first_try: missed
  caught_by: check

- name: model-called-twice-in-one-step
  source: https://github.com/deepspeedai/DeepSpeed/issues/4829
  symptom: out of memory
  kind: memory
  cause: The forward pass calls GPT-J twice, so the activations of both calls are kept.
  args: [--gpu, NVIDIA A100-SXM4-80GB, --gpus-per-node, '8']
  inputs: [models]
  names: gpu-memory
  invented: The GPUs, the batch and the ZeRO stage.
  fix:
  - file: train.py
    old: "        hidden = self.gptj.transformer(inputs_embeds=hidden, use_cache=False).last_hidden_state\n"
    new: ''
  first_try: rehearse
  caught_by: rehearse

- name: zero3-moves-the-whole-model-first
  source: https://github.com/deepspeedai/DeepSpeed/issues/4629
  symptom: out of memory
  kind: memory
  cause: The model is built outside zero.Init, so DeepSpeed moves all of it to each GPU before ZeRO-3
    divides it.
  args: [--gpu, NVIDIA A100-SXM4-80GB, --gpus-per-node, '8']
  names: gpu-memory
  invented: The model, which has 58 billion parameters.
  fix:
  - {file: train.py, old: ', enabled=False', new: ''}
  first_try: rehearse
  caught_by: rehearse

- name: zero-checkpoint-of-another-world-size
  source: https://github.com/deepspeedai/DeepSpeed/issues/2898
  symptom: failed resume
  kind: launch or config
  cause: The job resumes a ZeRO checkpoint with more data-parallel ranks than saved it.
  args: [--gpu, NVIDIA A100-SXM4-80GB, --gpus-per-node, '4']
  inputs: [zero_checkpoint]
  names: world size
  invented: The ranks are 2 and 3, where the report has 4 and 6.
  fix:
  - {file: job.sh, old: --num_gpus 3, new: --num_gpus 2}
  first_try: rehearse
  caught_by: rehearse

- name: checkpoint-shards-stay-on-their-nodes
  source: https://github.com/stanford-crfm/mistral/issues/48
  symptom: failed resume
  kind: environment
  cause: The nodes share no file system, so each has only the optimizer shards that it wrote.
  args: [--gpu, NVIDIA A100-SXM4-80GB, --gpus-per-node, '1']
  inputs: [zero_checkpoint]
  names: optim_states|shard
  invented: One GPU for each node. The folder is the one that the first node sees.
  fix:
  - {file: train.py, old: zero-checkpoint-of-node-0, new: zero-checkpoint}
  first_try: missed
  missed: The rehearsal fails at the load, but DeepSpeed's error does not say that a shard is missing.

- name: trainer-passes-no-checkpoint-tag
  source: https://github.com/huggingface/transformers/issues/22170
  symptom: failed resume
  kind: upstream bug
  cause: The Trainer neither wrote DeepSpeed's latest file nor let the user give a tag.

- name: lora-layers-on-another-gpu
  source: https://github.com/huggingface/peft/pull/145
  symptom: crash
  kind: upstream bug
  cause: PEFT's LoRA layers did not work with a model that is spread over GPUs.

- name: adalora-adds-losses-across-gpus
  source: https://github.com/zjunlp/EasyEdit/issues/149
  symptom: crash
  kind: upstream bug
  cause: PEFT's AdaLoRA adds regularisation terms that are on different GPUs.

- name: adapter-config-read-through-ddp
  source: https://github.com/huggingface/diffusers/pull/6206
  symptom: bad checkpoint
  kind: the user's Python
  cause: The final save reads peft_config from the DDP wrapper, which does not have it.
  args: [--gpu, NVIDIA A100-SXM4-80GB, --gpus-per-node, '2']
  names: peft_config
  fix:
  - {file: train.py, old: final = model, new: final = accelerator.unwrap_model(model)}
  first_try: rehearse
  caught_by: rehearse

- name: adapter-saved-empty
  source: https://github.com/tloen/alpaca-lora/issues/483
  symptom: bad checkpoint
  kind: the user's Python
  cause: The program replaces state_dict with PEFT's filter. PEFT filters again when it saves, and
    writes an empty adapter.
  args: [--gpu, NVIDIA A100-SXM4-80GB, --gpus-per-node, '2', --assume, peft==0.3.0]
  names: empty|partial-checkpoint
  fix:
  - file: train.py
    old: "model.state_dict = lambda *_, **__: get_peft_model_state_dict(model, whole())\n"
    new: ''
  cannot_run: It needs PEFT as of 2023. PEFT 0.22.0 saves the adapter correctly.
  first_try: missed
  missed: The fault is in the program, and the installed PEFT no longer has it.

- name: two-gpus-without-zero3
  source: https://github.com/hiyouga/LlamaFactory/issues/3025
  symptom: out of memory
  kind: memory
  cause: The model does not fit on one GPU, and without ZeRO-3 each of the two GPUs holds all of it.
  args: [--gpu, RTX 4090, --gpus-per-node, '2', --assume, llamafactory==0.9.5, --assume, transformers==5.6.0,
    --assume, accelerate==1.11.0]
  inputs: [models, conversations]
  packages: [llamafactory]
  names: memory
  invented: The model and the GPUs, which the report shows only in pictures.
  fix:
  - {file: ds.json, old: '"stage": 2', new: '"stage": 3, "stage3_gather_16bit_weights_on_model_save":
      true'}
  first_try: check
  caught_by: check

- name: long-conversations-on-a10
  source: https://github.com/hiyouga/LlamaFactory/issues/5184
  symptom: out of memory
  kind: memory
  cause: Each A10 holds all of GLM-4-9B, and long conversations do not fit beside it.
  args: [--gpu, NVIDIA A10, --gpus-per-node, '4', --assume, llamafactory==0.9.5, --assume, transformers==5.6.0,
    --assume, accelerate==1.11.0]
  inputs: [models, conversations]
  packages: [llamafactory]
  names: memory
  invented: The length of 8192 tokens.
  fix:
  - file: sft.yaml
    old: 'cutoff_len: 8192'
    new: "cutoff_len: 2048\ndeepspeed: zero3.json"
  first_try: rehearse
  caught_by: rehearse

- name: overlap-comm-gives-zero-loss
  source: https://github.com/haotian-liu/LLaVA/issues/1661
  symptom: wrong loss
  kind: upstream bug
  cause: DeepSpeed's overlap_comm gives a loss of zero on several GPUs.

- name: nccl-built-for-another-cuda
  source: https://github.com/modelscope/ms-swift/issues/1519
  symptom: crash
  kind: environment
  cause: The installed NCCL does not match the installed CUDA.
  not_reproducible: The report names no versions, and the fault needs GPUs.
  first_try: missed

- name: megatron-load-folder-has-no-checkpoint
  source: https://github.com/NVIDIA/Megatron-LM/issues/1317
  symptom: failed resume
  kind: launch or config
  cause: --load names a folder without a checkpoint, so --exit-on-missing-checkpoint ends the job
    at once.
  args: [--gpu, NVIDIA A100-SXM4-80GB, --gpus-per-node, '2', --assume, megatron-core==0.17.1]
  inputs: [megatron_tracker, megatron_checkpoint]
  packages: [megatron-lm-old]
  names: checkpoint
  invented: The model, and which wrong folder it is.
  fix:
  - {file: job.sh, old: megatron-checkpoint/iter_0000001, new: megatron-checkpoint}
  first_try: missed
  caught_by: check

- name: megatron-checkpoint-has-other-arguments
  source: https://github.com/NVIDIA/Megatron-LM/issues/933
  symptom: failed resume
  kind: launch or config
  cause: The checkpoint was saved with add_position_embedding off, and the launch leaves it on.
  args: [--gpu, NVIDIA A100-SXM4-80GB, --gpus-per-node, '2', --assume, megatron-core==0.17.1]
  inputs: [megatron_tracker, megatron_checkpoint]
  packages: [megatron-lm-old]
  names: position.embedding
  invented: A small model, and a checkpoint that holds arguments but no weights.
  fix:
  - {file: job.sh, old: '--load ', new: '--no-position-embedding --load '}
  first_try: rehearse
  caught_by: rehearse

- name: transformer-engine-breaks-fsdp-memory
  source: https://github.com/NVIDIA-NeMo/Megatron-Bridge/issues/1856
  symptom: out of memory
  kind: upstream bug
  cause: A bug in Transformer Engine made all Megatron FSDP jobs run out of memory.

- name: nccl-2-4-2-hangs
  source: https://github.com/NVIDIA/nccl/issues/238
  symptom: hang
  kind: upstream bug
  cause: NCCL 2.4.2 hangs at random in its low-latency protocol.

- name: connection-between-pods-times-out
  source: https://github.com/NVIDIA/nccl/issues/706
  symptom: hang
  kind: hardware or network
  cause: A TCP connection between two pods times out.

- name: ranks-have-uneven-batches
  source: https://github.com/microsoft/PyMarlin/issues/80
  symptom: hang
  kind: the user's Python
  cause: The ranks have different numbers of batches, and the loop does not use DDP's join.
  args: [--gpu, NVIDIA A100-SXM4-80GB, --gpus-per-node, '2']
  names: rehearse-hang
  invented: The size of the data.
  fix:
  - {file: train.py, old: enable=False, new: ''}
  first_try: rehearse
  caught_by: rehearse

- name: validation-on-one-rank-through-ddp
  source: https://github.com/jpata/particleflow/pull/233
  symptom: hang
  kind: the user's Python
  cause: Rank 0 validates alone through the DDP wrapper, which broadcasts buffers, while the others
    wait in a barrier.
  args: [--gpu, NVIDIA A100-SXM4-80GB, --gpus-per-node, '2']
  names: rehearse-hang
  fix:
  - {file: train.py, old: print(model(, new: print(model.module(}
  first_try: rehearse
  caught_by: rehearse

- name: efa-rdma-with-forked-workers
  source: https://github.com/aws/sagemaker-training-toolkit/pull/106
  symptom: crash
  kind: environment
  cause: With FI_EFA_USE_DEVICE_RDMA=1, the job crashes when a DataLoader forks its workers.
  args: [--gpu, NVIDIA A100-SXM4-40GB, --gpus-per-node, '8', --nodes, '2']
  names: FI_EFA
  cannot_run: It needs EFA and its libraries as of 2021.
  fix:
  - {file: job.sh, old: ' FI_EFA_USE_DEVICE_RDMA=1', new: ''}
  - {file: job.sh, old: ' -x FI_EFA_USE_DEVICE_RDMA', new: ''}
  first_try: missed
  missed: The variable is right on most EFA clusters, and the library's version cannot be seen.

- name: torchvision-dropped-a-function
  source: https://github.com/Intellindust-AI-Lab/DEIM/issues/6
  symptom: crash
  kind: environment
  cause: An augmentation that starts in the fourth epoch calls a function that the installed torchvision
    no longer has.
  not_reproducible: It needs torchvision, which the tests do not install.
  first_try: missed

- name: gpu-needs-a-reboot
  source: https://github.com/johannakarras/DreamPose/issues/40
  symptom: out of memory
  kind: hardware or network
  cause: A GPU was in a bad state until the machine was restarted.

- name: vllm-captures-cuda-graphs
  source: https://github.com/zwhong714/PSFT/issues/13
  symptom: out of memory
  kind: memory
  cause: vLLM runs out of memory while it captures CUDA graphs beside the training job.
  args: [--gpu, NVIDIA A100-SXM4-80GB, --gpus-per-node, '8']
  inputs: [models]
  names: memory
  cannot_run: It needs verl, Ray and vLLM.
  invented: The model and the GPUs.
  fix:
  - {file: job.sh, old: enforce_eager=false, new: enforce_eager=true}
  first_try: missed
  missed: The settings of verl and the memory of vLLM are not modelled.

- name: learning-rate-too-small-for-the-batch
  source: https://github.com/huggingface/accelerate/issues/485
  symptom: wrong loss
  kind: launch or config
  cause: Two GPUs take half as many steps, and the learning rate is too small to make up for that.
  args: [--gpu, NVIDIA A100-SXM4-80GB, --gpus-per-node, '2']
  names: learning rate
  invented: The model and the first learning rate.
  fix:
  - {file: job.sh, old: 1e-5, new: 1e-3}
  first_try: missed
  missed: Only training shows whether a learning rate is right.

- name: learning-rate-too-large-for-summed-loss
  source: https://github.com/harryhan618/SCNN_Pytorch/issues/47
  symptom: wrong loss
  kind: launch or config
  cause: The loss explodes on several GPUs unless the learning rate is divided by their number.
  args: [--gpu, NVIDIA A100-SXM4-80GB, --gpus-per-node, '4']
  names: learning rate
  invented: The model, and that the GPUs' losses are summed.
  fix:
  - {file: job.sh, old: '0.16', new: '0.04'}
  first_try: missed
  missed: Only training shows whether a learning rate is right, and DataParallel is not rehearsed.

- name: checkpoint-saved-by-the-master-alone
  source: https://github.com/Bria-AI/Zero-to-Wan/pull/1
  symptom: hang
  kind: the user's Python
  cause: Only the master process calls the function that saves, which needs every rank.
  args: [--gpu, NVIDIA A100-SXM4-80GB, --gpus-per-node, '2']
  names: rehearse-hang
  invented: FSDP as the reason why the save needs every rank, and the interval.
  fix:
  - {file: train.py, old: if master_process and step, new: if step}
  first_try: rehearse
  caught_by: rehearse

- name: save-state-races-for-its-folder
  source: https://github.com/huggingface/accelerate/pull/1760
  symptom: bad checkpoint
  kind: upstream bug
  cause: In save_state, one process creates the folder while another checks that it does not exist.

- name: model-paused-before-the-save
  source: https://github.com/THUDM/slime/issues/1886
  symptom: bad checkpoint
  kind: upstream bug
  cause: A change in slime frees the Megatron model's GPU memory before the checkpoint is saved.

- name: best-accuracy-restored-on-another-gpu
  source: https://github.com/pytorch/examples/pull/515
  symptom: failed resume
  kind: the user's Python
  cause: The best accuracy is loaded onto the GPU that saved it, and compared with an accuracy on
    another GPU.
  args: [--gpu, NVIDIA A100-SXM4-80GB, --gpus-per-node, '2']
  names: cuda:0.*cuda:1|cuda:1.*cuda:0|same device|different GPUs
  fix:
  - {file: train.py, old: '("checkpoint.pt")["best"]', new: '("checkpoint.pt")["best"].to(local_rank)'}
  first_try: rehearse
  caught_by: rehearse

- name: cpu-adam-lacks-curand
  source: https://github.com/LAION-AI/Open-Assistant/issues/2029
  symptom: crash
  kind: environment
  cause: DeepSpeed cannot build cpu_adam, because the image lacks CUDA's development libraries, such
    as cuRAND.
  not_reproducible: It needs a GPU and an incomplete CUDA toolkit.
  first_try: missed

- name: trainer-subclass-reads-through-ddp
  source: https://github.com/stanford-crfm/mistral/pull/79
  symptom: crash
  kind: the user's Python
  cause: A Trainer subclass reads the model's layers when it logs, but on several GPUs it is given
    the DDP wrapper.
  args: [--gpu, NVIDIA A100-SXM4-80GB, --gpus-per-node, '2']
  names: has no attribute 'model'
  invented: The model and the logging interval.
  fix:
  - {file: train.py, old: print(model.model, new: print(model.module.model}
  first_try: rehearse
  caught_by: rehearse

- name: old-transformers-resumes-lora-strictly
  source: https://github.com/haotian-liu/LLaVA/issues/1200
  symptom: failed resume
  kind: upstream bug
  cause: An old transformers expects other keys in a DeepSpeed checkpoint of a LoRA model.

- name: batch-not-a-multiple-of-the-gpus
  source: https://github.com/maszhongming/MatchSum/issues/11
  symptom: crash
  kind: launch or config
  cause: The program requires a batch size that is a multiple of the number of GPUs.
  args: [--gpu, NVIDIA A100-SXM4-80GB, --gpus-per-node, '4']
  names: batch_size
  fix:
  - {file: job.sh, old: '--gpus=0,1,3', new: '--gpus=0,1,3 --batch_size 12'}
  first_try: missed
  caught_by: rehearse

- name: program-requires-eight-ranks
  source: https://github.com/KellerJordan/modded-nanogpt/issues/115
  symptom: crash
  kind: launch or config
  cause: The launch has four ranks, and the program asserts that it has eight.
  args: [--gpu, H100, --gpus-per-node, '4']
  names: world_size == 8
  fix:
  - file: train.py
    old: "assert world_size == 8\n"
    new: ''
  first_try: missed
  caught_by: rehearse

- name: fsdp-finds-no-layers-to-wrap
  source: https://github.com/ByteDance-Seed/VeOmni/issues/159
  symptom: out of memory
  kind: memory
  cause: The model does not list its layer class in _no_split_modules, so FSDP gathers the whole model
    at once.
  args: [--gpu, NVIDIA A100-SXM4-80GB, --gpus-per-node, '2']
  names: gpu-memory
  invented: The model and the GPUs.
  fix:
  - {file: train.py, old: _no_split_modules = (), new: '_no_split_modules = ("Block",)'}
  first_try: rehearse
  caught_by: rehearse
