# DeepSeek-R1 in FP8 on MI355X, disaggregated: SGLang behind its router, with MoRI moving the KV cache.
# The settings follow InferenceX's AMD launcher. This has not been run on an AMD GPU.
#
# Add what belongs to your fabric: disaggregation-ib-device, NCCL_IB_HCA, and MoRI's traffic class and service
# level (MORI_RDMA_TC, MORI_IO_TC, MORI_RDMA_SL, MORI_IO_SL). See docs/hardware.md.
schema: 2

base:
  name: mi355x-fp8-dsr1
  model:
    path: hf:deepseek-ai/DeepSeek-R1-0528
    container: lmsysorg/sglang:v0.5.12-rocm720-mi35x
    precision: fp8
  resources: {gpu_type: mi355x, gpus_per_node: 8}
  slurm: {time_limit: "3:00:00"}
  health_check: {max_attempts: 360}

  engine: sglang
  frontend: {type: sglang-router, enable_multiple_frontends: false}

  roles:
    prefill:
      env: &env
        MORI_IO_QP_MAX_CQE: 32768
        MORI_IO_QP_MAX_SEND_WR: 16384
        MORI_IO_QP_MAX_SGE: 2
        MORI_IO_SQ_BACKOFF_TIMEOUT_US: 50000
        MORI_IO_TC_DISABLE: 0
        MORI_SHMEM_MODE: ISOLATION
        SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT: 3600
        SGLANG_DISAGGREGATION_WAITING_TIMEOUT: 3600
        SGLANG_MORI_NUM_WORKERS: 4
        SGLANG_MORI_QP_PER_TRANSFER: 4
        TORCH_NCCL_BLOCKING_WAIT: 1  # without it, ROCm 7.2.0 crashes while capturing graphs
      args:
        <<: &both
          trust-remote-code: true
          tensor-parallel-size: 8
          disaggregation-transfer-backend: mori
          attention-backend: aiter
          kv-cache-dtype: fp8_e4m3
          load-balance-method: round_robin
          watchdog-timeout: 3600
          max-running-requests: 128
          cuda-graph-max-bs: 128
        mem-fraction-static: 0.8
        chunked-prefill-size: 262144
        disable-radix-cache: true
    decode:
      env: *env
      args:
        <<: *both
        mem-fraction-static: 0.85

  benchmark: {type: sa-bench, isl: 1024, osl: 1024}

# Low latency: tensor-parallel workers of one node each.
zip_override_1k1k_lowlat:
  topology: [1p1d, 1p2d]
  benchmark:
    concurrencies: [[4, 16, 64], [32, 128, 256]]

# High throughput: decode spreads its experts over two nodes, and MoRI also carries the tokens between them.
override_1k1k_hightpt:
  topology: 1p1d
  benchmark:
    concurrencies: [512, 1024, 2048]
  roles:
    decode:
      env:
        MORI_EP_LAUNCH_CONFIG_MODE: AUTO
        SGLANG_MORI_DISPATCH_DTYPE: auto
        SGLANG_MORI_NUM_MAX_DISPATCH_TOKENS_PER_RANK: 512
      args:
        tensor-parallel-size: &decode_gpus 16
        data-parallel-size: *decode_gpus
        expert-parallel-size: *decode_gpus
        enable-dp-attention: true
        enable-dp-lm-head: true
        moe-dense-tp-size: 1
        moe-a2a-backend: mori
        deepep-mode: normal
        max-running-requests: 4096
        cuda-graph-max-bs: 160
        chunked-prefill-size: 8192  # the tokens that a rank dispatches, times the ranks
