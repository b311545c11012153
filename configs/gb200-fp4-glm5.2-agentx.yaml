# GLM-5.2 in NVFP4 on GB200 under AgentX's coding sessions: one prefill worker that offloads its KV cache to host
# memory, and four decode workers. The settings follow InferenceX's recipe disagg-gb200-1p4d-dep8-tp4-c48-mtp, which
# was published at 48 lanes on a nightly image; the release named here is that of its other GLM-5.2 entries.
# This has not been run on a GPU.
#
# Session headers, keep-alive and the client's data are set up by `type: agentx`. See docs/agentic.md.
schema: 2
name: gb200-fp4-glm5.2-agentx
model:
  path: hf:nvidia/GLM-5.2-NVFP4
  container: lmsysorg/sglang:v0.5.17-cu130
  precision: fp4
resources: {gpu_type: gb200, gpus_per_node: 4}
slurm: {time_limit: "8:00:00"}
health_check: {max_attempts: 1440}
topology: 1p4d

# AgentX's rules fix the speculative acceptance length for each model, so the answers are not the model's own.
engine: {type: sglang, acceptance_length: 2.5}
dynamo:
  install: true
  source: {rev: 71eb001e17fa73c742f0afe1a6ed96836cb135fd}
frontend:
  type: dynamo
  args:
    router-mode: kv
    router-session-affinity-ttl-secs: 3600
    active-decode-blocks-threshold: None
    active-prefill-tokens-threshold: None
    active-prefill-tokens-threshold-frac: None

roles:
  prefill:
    gpus: 8
    env:
      <<: &env
        MC_FORCE_MNNVL: 1
        NCCL_CUMEM_ENABLE: 1
        NCCL_MNNVL_ENABLE: 1
        NVSHMEM_REMOTE_TRANSPORT: none
        SGLANG_DISABLE_TP_MEMORY_INBALANCE_CHECK: 1
        SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT: 100000
        SGLANG_DISAGGREGATION_HEARTBEAT_MAX_FAILURE: 100000
        SGLANG_DISAGGREGATION_WAITING_TIMEOUT: 100000
        SGLANG_ENABLE_THINKING: 1
        SGLANG_MOONCAKE_CUSTOM_MEM_POOL: "True"
        SGLANG_REASONING_EFFORT: max
        SGLANG_USE_MESSAGE_QUEUE_BROADCASTER: 0
        TORCH_DISTRIBUTED_DEFAULT_TIMEOUT: 1800
        UCX_TLS: cuda_copy,cuda_ipc,sm,self,tcp
      SGLANG_ENABLE_UNIFIED_RADIX_TREE: 1
    args:
      <<: &args
        served-model-name: nvidia/GLM-5.2-NVFP4
        trust-remote-code: true
        quantization: modelopt_fp4
        kv-cache-dtype: fp8_e4m3
        context-length: 1048576
        disaggregation-transfer-backend: nixl
        max-running-requests: 16
        cuda-graph-max-bs: 16
        nsa-prefill-backend: trtllm
        nsa-decode-backend: trtllm
        fp4-gemm-backend: flashinfer_cutlass
        enable-flashinfer-allreduce-fusion: true
        weight-loader-prefetch-checkpoints: true
        model-loader-extra-config: '{"enable_multithread_load": true}'
        speculative-algorithm: EAGLE
        speculative-eagle-topk: 1
      tensor-parallel-size: 8
      data-parallel-size: 8
      expert-parallel-size: 8
      enable-dp-attention: true
      enable-dp-lm-head: true
      load-balance-method: total_tokens
      chunked-prefill-size: 65536
      max-prefill-tokens: 16384
      disable-cuda-graph: true
      moe-runner-backend: flashinfer_cutlass
      mem-fraction-static: 0.8
      enable-hierarchical-cache: true
      hicache-size: 135
      hicache-write-policy: write_back
      hicache-io-backend: direct
      speculative-num-steps: 1
      speculative-num-draft-tokens: 2
  decode:
    gpus: 4
    env:
      <<: *env
      SGLANG_CLIP_MAX_NEW_TOKENS_ESTIMATION: 8
      SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK: 512
      SGLANG_MOE_NVFP4_DISPATCH: 1
      SGLANG_NVFP4_CKPT_FP8_NEXTN_MOE: 1
    args:
      <<: *args
      tensor-parallel-size: 4
      disable-radix-cache: true
      chunked-prefill-size: 64
      moe-runner-backend: flashinfer_trtllm
      mem-fraction-static: 0.9
      skip-tokenizer-init: true
      stream-interval: 30
      disaggregation-decode-extra-slots: 0
      speculative-num-steps: 2
      speculative-num-draft-tokens: 3

benchmark:
  type: agentx
  concurrencies: [24, 48]
