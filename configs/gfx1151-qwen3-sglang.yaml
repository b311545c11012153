# A small model on a Radeon 8060S (Strix Halo) with SGLang: a short benchmark, then gsm8k on the same server.
# Run it with `srtslurm submit --local`. This has not been run on an AMD GPU.
schema: 2

name: gfx1151-qwen3-sglang
model:
  path: hf:Qwen/Qwen3-0.6B
  # There is no default image for this GPU. Give yours under `containers` in srtslurm.yaml,
  # or set `container_runtime: none` there to use an SGLang that is installed.
  container: sglang-gfx1151
  precision: bf16
resources: {gpu_type: gfx1151, gpus_per_node: 1}  # the hardware table gives Triton attention, no graphs and no AITER

engine: sglang
frontend: sglang  # no router
topology: 1a
roles:
  agg:
    args:
      context-length: 4096
      disable-radix-cache: true

benchmark: {type: sa-bench, isl: 64, osl: 16, concurrencies: [1, 4]}
evaluations:
  - {type: gsm8k, num_examples: 100, num_threads: 4}
