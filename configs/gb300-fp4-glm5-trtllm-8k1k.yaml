# GLM-5 in NVFP4 on GB300, 8,192 tokens in and 1,024 out: TensorRT-LLM behind Dynamo, 19 points.
# The settings are those published in NVIDIA/srt-slurm pull 48.
#
# Read a group by column: each column is a point. Decode's max_num_tokens is its batch cap times (1 + draft tokens).
schema: 2

base:
  name: gb300-fp4-glm5-trtllm
  model:
    path: nvidia/GLM5-NVFP4  # an alias: give its folder under model_paths in srtslurm.yaml
    container: nvcr.io/nvidia/ai-dynamo/tensorrtllm-runtime:1.1.0-dev.3
    precision: fp4
  resources: {gpu_type: gb300, gpus_per_node: 4}
  health_check: {max_attempts: 360, interval_seconds: 10}

  engine: trtllm
  frontend: {type: dynamo, enable_multiple_frontends: false}
  dynamo: {install: false}

  roles:
    prefill:
      env: &env
        ENROOT_ALLOW_DEV: "yes"
        MIMALLOC_PURGE_DELAY: 0
        NCCL_GRAPH_MIXING_SUPPORT: 0
        TLLM_LOG_LEVEL: INFO
        TRTLLM_ENABLE_PDL: 1
        TRTLLM_SERVER_DISABLE_GC: 1
        TRTLLM_WORKER_DISABLE_GC: 1
      args:
        <<: &both
          trust_remote_code: true
          custom_tokenizer: glm_moe_dsa
          pipeline_parallel_size: 1
          print_iter_log: true
          cache_transceiver_config: {backend: UCX, max_tokens_in_buffer: 16384}
        tensor_parallel_size: &prefill_gpus 2
        moe_expert_parallel_size: *prefill_gpus
        enable_attention_dp: true
        disable_overlap_scheduler: true
        max_batch_size: 2
        max_num_tokens: 16640
        max_seq_len: 8232
        cuda_graph_config: null  # no graphs
        moe_config: {backend: CUTEDSL}
        kv_cache_config: {dtype: fp8, enable_block_reuse: false, free_gpu_memory_fraction: 0.6}
    decode:
      env: *env
      args:
        <<: *both
        enable_attention_dp: false
        enable_lm_head_tp_in_adp: false
        max_seq_len: 9256
        stream_interval: 100
        num_postprocess_workers: 4
        cuda_graph_config: {enable_padding: true, batch_sizes: auto}
        moe_config: {backend: TRTLLM, use_low_precision_moe_combine: true}
        kv_cache_config: {dtype: fp8, enable_block_reuse: false}
        nvfp4_gemm_config: {allowed_backends: [cutlass, cublaslt, cutedsl, cuda_core]}

  benchmark: {type: sa-bench, isl: 8192, osl: 1024, custom_tokenizer: glm_moe_dsa, use_chat_template: false}

# Low latency, a token a step: attention is tensor-parallel.
zip_override_8k1k_stp_lowlat:
  topology: [1p4d, 1p5d, 1p2d, 2p3d, 4p3d]
  benchmark:
    concurrencies: [4, [5, 10, 25], 42, 117, 231]
  roles:
    decode:
      args:
        tensor_parallel_size: &stp_lowlat_gpus [8, 4, 8, 8, 8]
        moe_expert_parallel_size: *stp_lowlat_gpus
        max_batch_size: &stp_lowlat_batch [1, 4, 16, 32, 64]
        max_num_tokens: *stp_lowlat_batch
        kv_cache_config: {free_gpu_memory_fraction: 0.9}
        allreduce_strategy: [MNNVL, null, MNNVL, MNNVL, MNNVL]

# High throughput, a token a step: attention is data-parallel.
zip_override_8k1k_stp_hightpt:
  topology: [9p1d, 12p1d, 15p1d, 20p1d]
  benchmark:
    concurrencies: [615, 1127, 1229, 2151]
  roles:
    decode:
      args:
        tensor_parallel_size: &stp_hightpt_gpus [32, 16, 32, 16]
        moe_expert_parallel_size: *stp_hightpt_gpus
        max_batch_size: &stp_hightpt_batch [16, 64, 32, 128]
        max_num_tokens: *stp_hightpt_batch
        kv_cache_config: {free_gpu_memory_fraction: [0.75, 0.8, 0.75, 0.8]}
        enable_attention_dp: true
        moe_config: {backend: CUTEDSL}

# Low latency with multi-token prediction.
zip_override_8k1k_mtp_lowlat:
  topology: [1p5d, 1p2d, 1p4d, 1p1d]
  benchmark:
    concurrencies: [5, 22, [4, 24], 24]
  roles:
    prefill:
      args:
        speculative_config: &mtp_lowlat {decoding_type: MTP, num_nextn_predict_layers: 3}
    decode:
      args:
        speculative_config: *mtp_lowlat
        tensor_parallel_size: &mtp_lowlat_gpus [4, 8, 8, 8]
        moe_expert_parallel_size: *mtp_lowlat_gpus
        max_batch_size: [1, 8, 4, 16]
        max_num_tokens: [4, 32, 16, 64]
        kv_cache_config: {free_gpu_memory_fraction: [0.85, 0.9, 0.9, 0.9]}
        allreduce_strategy: [null, MNNVL, MNNVL, MNNVL]

# High throughput with multi-token prediction.
zip_override_8k1k_mtp_hightpt:
  topology: [5p1d, 9p1d, 15p1d, 12p1d, 13p1d, 18p1d]
  benchmark:
    concurrencies: [180, 333, 666, 666, 1076, 1229]
  roles:
    prefill:
      args:
        speculative_config: &mtp_hightpt {decoding_type: MTP, num_nextn_predict_layers: [3, 3, 3, 2, 1, 1]}
    decode:
      args:
        speculative_config: *mtp_hightpt
        tensor_parallel_size: &mtp_hightpt_gpus [32, 32, 32, 16, 8, 16]
        moe_expert_parallel_size: *mtp_hightpt_gpus
        max_batch_size: [4, 8, 16, 32, 128, 64]
        max_num_tokens: [16, 32, 64, 96, 256, 128]
        kv_cache_config: {free_gpu_memory_fraction: [0.6, 0.6, 0.6, 0.7, 0.8, 0.7]}
        enable_attention_dp: true
        enable_lm_head_tp_in_adp: true
        moe_config: {backend: CUTEDSL}
