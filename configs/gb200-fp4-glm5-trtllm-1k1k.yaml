# GLM-5 in NVFP4 on GB200, 1,024 tokens in and 1,024 out: TensorRT-LLM behind Dynamo, 15 points.
# The settings are those published in NVIDIA/srt-slurm pull 48.
#
# Read a group by column: each column is a point. Decode's max_num_tokens is its batch cap times (1 + draft tokens).
schema: 2

base:
  name: gb200-fp4-glm5-trtllm
  model:
    path: nvidia/GLM5-NVFP4  # an alias: give its folder under model_paths in srtslurm.yaml
    container: nvcr.io/nvidia/ai-dynamo/tensorrtllm-runtime:1.1.0-dev.3
    precision: fp4
  resources: {gpu_type: gb200, gpus_per_node: 4}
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
        tensor_parallel_size: &prefill_gpus 4
        moe_expert_parallel_size: *prefill_gpus
        enable_attention_dp: true
        disable_overlap_scheduler: true
        max_batch_size: 16
        max_num_tokens: 16384
        max_seq_len: 1064
        cuda_graph_config: null  # no graphs
        moe_config: {backend: CUTEDSL}
        kv_cache_config: {dtype: fp8, enable_block_reuse: false, free_gpu_memory_fraction: 0.6}
    decode:
      env: *env
      args:
        <<: *both
        enable_attention_dp: false
        enable_lm_head_tp_in_adp: false
        max_seq_len: 2088
        stream_interval: 100
        num_postprocess_workers: 4
        cuda_graph_config: {enable_padding: true, batch_sizes: auto}
        moe_config: {backend: TRTLLM, use_low_precision_moe_combine: true}
        kv_cache_config: {dtype: fp8, enable_block_reuse: false}
        nvfp4_gemm_config: {allowed_backends: [cutlass, cublaslt, cutedsl, cuda_core]}

  benchmark: {type: sa-bench, isl: 1024, osl: 1024, custom_tokenizer: glm_moe_dsa, use_chat_template: false}

# Low latency, a token a step: attention is tensor-parallel.
zip_override_1k1k_stp_lowlat:
  topology: [1p5d, 1p4d]
  benchmark:
    concurrencies: [[5, 15, 30, 50], [4, 180, 360, 616]]
  roles:
    decode:
      args:
        tensor_parallel_size: &stp_lowlat_gpus [4, 8]
        moe_expert_parallel_size: *stp_lowlat_gpus
        max_batch_size: &stp_lowlat_batch [8, 128]
        max_num_tokens: *stp_lowlat_batch
        kv_cache_config: {free_gpu_memory_fraction: 0.9}
        allreduce_strategy: [null, MNNVL]

# High throughput, a token a step: attention is data-parallel.
zip_override_1k1k_stp_hightpt:
  topology: [1p1d, 2p1d, 2p1d, 4p1d, 2p1d]
  benchmark:
    concurrencies: [1229, 2253, 2253, 8192, 8192]
  roles:
    decode:
      args:
        tensor_parallel_size: &stp_hightpt_gpus [32, 32, 16, 32, 16]
        moe_expert_parallel_size: *stp_hightpt_gpus
        max_batch_size: &stp_hightpt_batch [32, 64, 128, 256, 512]
        max_num_tokens: *stp_hightpt_batch
        kv_cache_config: {free_gpu_memory_fraction: [0.7, 0.7, 0.75, 0.7, 0.75]}
        enable_attention_dp: true
        moe_config:
          backend: CUTEDSL
          load_balancer:
            - null
            - null
            - null
            - {num_slots: 288, layer_updates_per_iter: 1}
            - {num_slots: 256, layer_updates_per_iter: 1}

# Low latency with multi-token prediction.
zip_override_1k1k_mtp_lowlat:
  topology: [1p5d, 1p4d, 1p4d]
  benchmark:
    concurrencies: [10, 96, [8, 44, 192]]
  roles:
    prefill:
      args:
        speculative_config: &mtp_lowlat {decoding_type: MTP, num_nextn_predict_layers: [3, 2, 3]}
    decode:
      args:
        speculative_config: *mtp_lowlat
        tensor_parallel_size: &mtp_lowlat_gpus [4, 8, 8]
        moe_expert_parallel_size: *mtp_lowlat_gpus
        max_batch_size: [1, 16, 32]
        max_num_tokens: [4, 48, 128]
        kv_cache_config: {free_gpu_memory_fraction: [0.85, 0.9, 0.9]}
        allreduce_strategy: [null, MNNVL, MNNVL]

# High throughput with multi-token prediction.
zip_override_1k1k_mtp_hightpt:
  topology: [1p1d, 1p1d, 1p1d, 3p1d, 2p1d]
  benchmark:
    concurrencies: [[333, 666], 666, 1229, 4301, 4301]
  roles:
    prefill:
      args:
        speculative_config: &mtp_hightpt {decoding_type: MTP, num_nextn_predict_layers: [3, 2, 1, 1, 1]}
    decode:
      args:
        speculative_config: *mtp_hightpt
        tensor_parallel_size: &mtp_hightpt_gpus [32, 16, 16, 32, 16]
        moe_expert_parallel_size: *mtp_hightpt_gpus
        max_batch_size: [16, 32, 64, 128, 256]
        max_num_tokens: [64, 96, 128, 256, 512]
        kv_cache_config: {free_gpu_memory_fraction: [0.6, 0.7, 0.7, 0.6, 0.7]}
        enable_attention_dp: true
        enable_lm_head_tp_in_adp: true
        moe_config:
          backend: CUTEDSL
          load_balancer:
            - null
            - null
            - null
            - {num_slots: 288, layer_updates_per_iter: 1}
            - {num_slots: 256, layer_updates_per_iter: 1}
