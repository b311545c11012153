# A small model on a Radeon 8060S (Strix Halo) with vLLM: a short benchmark, then gsm8k on the same server.
# Run it with `srtslurm submit --local`. This has not been run on an AMD GPU.
schema: 2

name: gfx1151-qwen3-vllm
model:
  path: hf:Qwen/Qwen3-0.6B
  precision: bf16
resources: {gpu_type: gfx1151, gpus_per_node: 1}  # the hardware table gives the image, and turns AITER off

engine: vllm
frontend: vllm  # no router
topology: 1a
roles:
  agg:
    args:
      max-model-len: 4096
      gpu-memory-utilization: 0.5  # the GPU's memory is also the machine's

benchmark: {type: sa-bench, isl: 64, osl: 16, concurrencies: [1, 4]}
evaluations:
  - {type: gsm8k, num_examples: 100, num_threads: 4}
