# GLM-5.2 in FP8 on eight MI325X, with the checks that come before marking the hardware as verified.
# The flags are those of the model's AMD guide in vllm-project/recipes. This has not been run on an AMD GPU.
schema: 2

name: mi325x-fp8-glm5.2
model:
  path: hf:zai-org/GLM-5.2-FP8
  container: vllm/vllm-openai-rocm:v0.24.0  # v0.23.0 has no glm47 reasoning parser
  precision: fp8
resources: {gpu_type: mi325x, gpus_per_node: 8}
slurm: {time_limit: "2:00:00"}
health_check: {max_attempts: 360}

engine: vllm
frontend: vllm  # no router
topology: 1a
roles:
  agg:
    env:
      VLLM_ROCM_USE_AITER: 1
      VLLM_ROCM_USE_AITER_FUSION_SHARED_EXPERTS: 1
    args:
      tensor-parallel-size: 8
      speculative-config: {method: mtp, num_speculative_tokens: 5}
      max-model-len: 524288
      gpu-memory-utilization: 0.80
      max-num-seqs: 32
      kv-cache-dtype: fp8_e4m3
      linear-backend: aiter
      moe-backend: aiter
      reasoning-parser: glm47
      tool-call-parser: glm47
      enable-auto-tool-choice: true

benchmark: {type: verify}
