# Finds the best deployments of GLM-5 in NVFP4 on GB300, 8,192 tokens in and 1,024 out: `srtslurm tune` this file.
# The roles, and the shapes dep4 of prefill and tp4 and dep32 of decode, are those of gb300-fp4-glm5-8k1k.yaml.
# The other shapes are variations of them that have not run on GPUs.
schema: 2
name: gb300-fp4-glm5-tune
model:
  path: glm-5-fp4  # an alias: give its folder under model_paths in srtslurm.yaml
  container: lmsysorg/sglang:v0.5.11-cu130
  precision: fp4
identity:
  model: {repo: nvidia/GLM-5-NVFP4, revision: dc54ff55a7e9e71b85db953d8bc22eca894b44c6}
  frameworks: {dynamo: &dynamo 1.1.0, sglang: 0.5.11}
resources: {gpu_type: gb300, gpus_per_node: 4}
slurm: {time_limit: "2:00:00"}
health_check: {max_attempts: 360, interval_seconds: 10}

engine: sglang
frontend: {type: dynamo}
dynamo:
  source: {pypi: *dynamo}

roles:
  prefill:
    env: &env
      DYN_SKIP_SGLANG_LOG_FORMATTING: 1
      MC_FORCE_MNNVL: 1
      MC_TE_METRIC: "true"
      NCCL_CUMEM_ENABLE: 1
      NCCL_MNNVL_ENABLE: 1
      PYTHONUNBUFFERED: 1
      SGLANG_DISABLE_TP_MEMORY_INBALANCE_CHECK: 1
      SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT: 100000
      SGLANG_DISAGGREGATION_HEARTBEAT_MAX_FAILURE: 100000
      SGLANG_DISAGGREGATION_WAITING_TIMEOUT: 100000
      SGLANG_MOONCAKE_CUSTOM_MEM_POOL: "True"
      SGLANG_USE_MESSAGE_QUEUE_BROADCASTER: 0
      TORCH_DISTRIBUTED_DEFAULT_TIMEOUT: 1800
    args:
      <<: &both
        served-model-name: GLM-5-FP4
        trust-remote-code: true
        quantization: modelopt_fp4
        kv-cache-dtype: fp8_e4m3
        context-length: 9600
        disable-radix-cache: true
        disaggregation-transfer-backend: nixl
        fp4-gemm-backend: flashinfer_cutlass
        nsa-decode-backend: trtllm
        nsa-prefill-backend: trtllm
        weight-loader-prefetch-checkpoints: true
        model-loader-extra-config: {enable_multithread_load: true}
      tensor-parallel-size: &prefill_gpus 4
      data-parallel-size: *prefill_gpus
      expert-parallel-size: 1
      enable-dp-attention: true
      enable-dp-lm-head: true
      enable-flashinfer-allreduce-fusion: true
      load-balance-method: total_tokens
      moe-runner-backend: flashinfer_trtllm
      mem-fraction-static: 0.7
      max-running-requests: &prefill_batch 256
      cuda-graph-max-bs: *prefill_batch
      chunked-prefill-size: 32768
      max-prefill-tokens: 8192
  decode:
    env:
      <<: *env
      SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK: 512
      SGLANG_MOE_NVFP4_DISPATCH: 1
    args:
      <<: *both
      mem-fraction-static: 0.8
      skip-tokenizer-init: true
      stream-interval: 30

benchmark: {type: sa-bench, isl: 8192, osl: 1024}

tune:
  max_gpus: 72
  interactivity: [35, 60, 90]  # tokens a second per user
  max_median_ttft_ms: 5000
  budget_gpu_hours: 600

  # A shape is merged over its role. Worker counts, batch caps and CUDA graph sizes are left to the search.
  prefill:
    dep4: {}
    tp4:
      args:
        data-parallel-size: 1
        enable-dp-attention: null
        enable-dp-lm-head: null
        load-balance-method: null
        max-running-requests: 64
        cuda-graph-max-bs: 64
  decode:
    tp4:
      args: &tensor_parallel
        tensor-parallel-size: 4
        data-parallel-size: 1
        expert-parallel-size: 1
        enable-flashinfer-allreduce-fusion: true
        moe-runner-backend: flashinfer_trtllm
    tp8:
      args: {<<: *tensor_parallel, tensor-parallel-size: 8}
    dep16:
      args: &wide_experts
        tensor-parallel-size: 16
        data-parallel-size: 16
        expert-parallel-size: 16
        enable-dp-attention: true
        enable-dp-lm-head: true
        moe-dense-tp-size: 1
        moe-runner-backend: flashinfer_cutedsl
        moe-a2a-backend: deepep
        deepep-mode: low_latency
        deepep-config: /configs/deepep_config.json
        ep-dispatch-algorithm: static
        ep-num-redundant-experts: 32
    dep32:
      args: {<<: *wide_experts, tensor-parallel-size: 32, data-parallel-size: 32, expert-parallel-size: 32}
