# The layouts and options that change a worker's command. Flags are those that every tested release has.
schema: 2

base:
  name: sample
  model: {path: "hf:example/model", container: "example/image:1", precision: fp8}
  resources: {gpu_type: gb300, gpus_per_node: 4}
  benchmark: {type: sa-bench, isl: 128, osl: 128, concurrencies: 4}

override_sglang_direct:
  engine: sglang
  frontend: {type: sglang}
  topology: 1a
  roles:
    agg:
      args: {tp-size: 8, trust_remote_code: true, model-loader-extra-config: {enable_multithread_load: true}}

override_sglang_router:
  engine: sglang
  frontend: {type: sglang-router}
  topology: 2p1d
  profiling: {type: torch, prefill: {stop_step: 5}, decode: {start_step: 2, stop_step: 5}}
  roles:
    prefill: {kv_events: true, args: {tp-size: 2, pp-size: 2, disaggregation-transfer-backend: nixl}}
    decode: {kv_events: true, args: {tp-size: 8, ep-size: 8, disaggregation-transfer-backend: nixl}}

override_sglang_dynamo:
  engine: sglang
  frontend: {type: dynamo}
  topology: 1p2d
  profiling: {type: nsys, prefill: {stop_step: 5}, decode: {start_step: 2, stop_step: 5}}
  roles:
    prefill: {kv_events: true, args: {tp-size: 8, disaggregation-transfer-backend: mori}}
    decode: {args: {tp-size: 1, disaggregation-transfer-backend: mori}}

override_vllm_direct:
  engine: vllm
  frontend: {type: vllm}
  topology: 1a
  roles:
    agg:
      args:
        tensor-parallel-size: 4
        pipeline-parallel-size: 2
        enable-prefix-caching: false
        enable-chunked-prefill: false
        enable-flashinfer-autotune: false
        async-scheduling: false
        served-model-name: [one, two]
        speculative-config: {method: mtp, num_speculative_tokens: 5}

override_vllm_per_node:
  engine: vllm
  frontend: {type: vllm-router}
  topology: 1p1d
  profiling: {type: torch, prefill: {stop_step: 5}, decode: {start_step: 2, stop_step: 5}}
  roles:
    prefill: {kv_events: true, args: {tensor-parallel-size: 8, data-parallel-size: 2}}
    decode: {kv_events: true, args: {data-parallel-size: 8, enable-expert-parallel: true}}

override_vllm_per_gpu:
  engine: {type: vllm, dp_launch_mode: per_gpu, set_visible_devices: false}
  frontend: {type: dynamo}
  topology: 1p1d
  profiling: {type: nsys, prefill: {stop_step: 5}, decode: {start_step: 2, stop_step: 5}}
  roles:
    prefill: {kv_events: true, args: {tensor-parallel-size: 2, connector: kvbm}}
    decode: {args: {data-parallel-size: 8, enable-expert-parallel: true}}

override_vllm_mori:
  engine: {type: vllm, connector: moriio}
  frontend: {type: vllm-router}
  topology: 1p1d
  roles:
    prefill: {args: {tensor-parallel-size: 4}}
    decode: {args: {tensor-parallel-size: 4}}

override_vllm_offload:
  engine: {type: vllm, connector: lmcache-mp, acceptance_length: 2.5}
  frontend: {type: vllm-router}
  topology: 2a
  benchmark: {type: agentx, isl: null, osl: null, concurrencies: [4]}
  roles:
    agg: {args: {-tp: 4, speculative-config: {method: mtp, num_speculative_tokens: 3}}}

override_sglang_sessions:
  engine: sglang
  frontend: {type: sglang-router}
  topology: 2a
  benchmark: {type: agentx, isl: null, osl: null, concurrencies: [4]}
  roles:
    agg: {args: {tp: 4}}

zip_override_alone:
  engine: [sglang, sglang, vllm, vllm]
  isolate: [prefill, decode, prefill, decode]
  roles:
    prefill: {args: {tensor-parallel-size: 4, dyn-tool-call-parser: glm47}}
    decode: {args: {tensor-parallel-size: 8, dyn-tool-call-parser: glm47}}
